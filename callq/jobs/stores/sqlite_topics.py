"""The operations on topics, in SQL. redis_topics.lua is their twin."""

from callq.jobs.operations import BATCH_BYTES, BATCH_ITEMS, MAX_BACKLOG, SUBSCRIPTION_LEASE
from callq.jobs.stores.sqlite_schema import Tables


class TopicOperations(Tables):
    def subscribe(self, queue: str, topic: str, token: str | None) -> None:
        self._end_lapsed()
        adopted = self.sql(
            "UPDATE subscriptions SET token = ?, expires = ?"
            " WHERE queue = ? AND topic = ? AND token IS NULL",
            (token, self._lease_end, queue, topic),
        ).rowcount
        if not adopted:
            self.sql(
                "INSERT OR IGNORE INTO subscriptions (token, queue, topic, expires)"
                " VALUES (?, ?, ?, ?)",
                (token, queue, topic, self._lease_end),
            )

    def unsubscribe(self, queue: str, token: str) -> None:
        if row := self.sql("SELECT number FROM subscriptions WHERE token = ?", (token,)).fetchone():
            self._end(row[0])

    def publish(self, queue: str, topic: str, payload: bytes) -> int:
        self._end_lapsed()
        query = (
            "SELECT number, token, sent, received FROM subscriptions WHERE queue = ? AND topic = ?"
        )
        if topic.startswith("rpc-") and not self.sql(query, (queue, topic)).fetchall():
            self.subscribe(queue, topic, None)  # zaku's rpc subscribes only after adding its job.
        reached = 0
        for number, token, sent, received in self.sql(query, (queue, topic)).fetchall():
            if sent - received >= MAX_BACKLOG:
                self._end(number)
                continue
            self.sql("INSERT INTO messages VALUES (?, ?, ?)", (number, sent, payload))
            self.sql("UPDATE subscriptions SET sent = sent + 1 WHERE number = ?", (number,))
            reached += token is not None
        return reached

    def receive(self, queue: str, token: str, received: int) -> list[bytes] | None:
        """Returns the messages after the first `received`, or None if the subscription is over."""
        query = "SELECT number, received, expires FROM subscriptions WHERE token = ?"
        if (row := self.sql(query, (token,)).fetchone()) is None:
            return None
        number, acknowledged, expires = row
        # An idle subscriber looks often, and most looks should write nothing.
        if received > acknowledged or expires < self.now + SUBSCRIPTION_LEASE / 2:
            self.sql(
                "DELETE FROM messages WHERE subscription = ? AND number < ?", (number, received)
            )
            update = "UPDATE subscriptions SET received = ?, expires = ? WHERE number = ?"
            self.sql(update, (max(received, acknowledged), self._lease_end, number))
        return self._first_messages(number)

    def renew_subscriptions(self, tokens: list[str]) -> None:
        update = "UPDATE subscriptions SET expires = ? WHERE token = ?"
        self.sql_many(update, [(self._lease_end, token) for token in tokens])

    @property
    def _lease_end(self) -> float:
        return self.now + SUBSCRIPTION_LEASE

    def _first_messages(self, number: int) -> list[bytes]:
        query = "SELECT data FROM messages WHERE subscription = ? ORDER BY number LIMIT ?"
        messages, size = [], 0
        for (data,) in (cursor := self.sql(query, (number, BATCH_ITEMS))):
            messages.append(data)
            if (size := size + len(data)) > BATCH_BYTES:
                break
        cursor.close()
        return messages

    def _end_lapsed(self) -> None:
        query = "SELECT number, token FROM subscriptions WHERE expires < ?"
        for number, token in self.sql(query, (self.now,)).fetchall():
            if token and self.is_kept(token):
                self.renew_subscriptions([token])
            else:
                self._end(number)

    def _end(self, number: int) -> None:
        self.sql("DELETE FROM messages WHERE subscription = ?", (number,))
        self.sql("DELETE FROM subscriptions WHERE number = ?", (number,))
