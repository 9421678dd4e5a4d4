"""The operations on topics, in SQL. redis/topics.lua is their twin.

A topic's messages are numbered and stored once. Each subscription has its place among them, and a
message is deleted when every subscription has passed it.
"""

from callq.jobs import operations as op
from callq.jobs.rules import BATCH_BYTES, BATCH_ITEMS, MAX_BACKLOG, SUBSCRIPTION_LEASE
from callq.jobs.stores.sqlite.tables import Tables

_TOPIC = "queue = ?1 AND topic = ?2"


class TopicOperations(Tables):
    def subscribe(self, request: op.Subscribe) -> None:
        self._end_lapsed()
        adopt = (
            f"UPDATE subscriptions SET token = ?3, expires = ?4 WHERE {_TOPIC} AND token IS NULL"
        )
        parameters = request.queue, request.topic, request.token, self._lease_end
        if not self.sql(adopt, parameters).rowcount:
            self._open(request.queue, request.topic, request.token)

    def unsubscribe(self, request: op.Unsubscribe) -> None:
        self._end("token = ?", request.token)

    def publish(self, request: op.Publish) -> int:
        queue, topic = request.queue, request.topic
        self._end_lapsed()
        number = self._next_number(queue, topic)
        self._end(f"{_TOPIC} AND unread <= ?3", queue, topic, number - MAX_BACKLOG)
        count = f"SELECT count(*), count(token) FROM subscriptions WHERE {_TOPIC}"
        readers, subscribers = self.sql(count, (queue, topic)).fetchone()
        if not readers:
            if not topic.startswith("rpc-"):
                return 0
            number = self._open(queue, topic, None)  # zaku's rpc subscribes after adding its job.
        self.insert("messages", request.payload, queue=queue, topic=topic, number=number)
        self.announce(queue, "messages", topic)
        return int(subscribers)

    def receive(self, request: op.Receive) -> list[bytes] | None:
        query = "SELECT queue, topic, first, unread, expires FROM subscriptions WHERE token = ?"
        if (row := self.sql(query, (request.token,)).fetchone()) is None:
            return None
        queue, topic, first, acknowledged, expires = row
        unread = max(first + request.received, acknowledged)
        # An idle subscriber may poll often, and most polls should write nothing.
        if unread > acknowledged or expires < self.lease_clock + SUBSCRIPTION_LEASE / 2:
            update = "UPDATE subscriptions SET unread = ?, expires = ? WHERE token = ?"
            self.sql(update, (unread, self._lease_end, request.token))
            self._delete_read(queue, topic)
        return self._messages_from(queue, topic, unread)

    def renew_subscriptions(self, tokens: list[str]) -> None:
        update = "UPDATE subscriptions SET expires = ? WHERE token = ?"
        self.sql_many(update, [(self._lease_end, token) for token in tokens])

    @property
    def _lease_end(self) -> float:
        return self.lease_clock + SUBSCRIPTION_LEASE

    def _open(self, queue: str, topic: str, token: str | None) -> int:
        """Returns the number of the subscription's first message."""
        first = self._next_number(queue, topic)
        row = token, queue, topic, self._lease_end, first, first
        self.sql("INSERT OR IGNORE INTO subscriptions VALUES (?, ?, ?, ?, ?, ?)", row)
        return first

    def _next_number(self, queue: str, topic: str) -> int:
        after_last = f"SELECT max(number) + 1 FROM messages WHERE {_TOPIC}"
        all_read = f"SELECT max(unread) FROM subscriptions WHERE {_TOPIC}"
        return int(self.value(f"SELECT coalesce(({after_last}), ({all_read}), 0)", queue, topic))

    def _messages_from(self, queue: str, topic: str, number: int) -> list[bytes]:
        query = f"SELECT data FROM messages WHERE {_TOPIC} AND number = ?3"
        messages: list[bytes] = []
        size = 0
        while size <= BATCH_BYTES and len(messages) < BATCH_ITEMS:
            if (data := self.value(query, queue, topic, number + len(messages))) is None:
                break
            messages.append(data)
            size += len(data)
        return messages

    def _end_lapsed(self) -> None:
        query = "SELECT rowid, token FROM subscriptions WHERE expires < ?"
        for row, token in self.sql(query, (self.asked_at,)).fetchall():
            if token and self.is_kept_alive(token):
                self.renew_subscriptions([token])
            else:
                self._end("rowid = ?", row)

    def _end(self, condition: str, *parameters: object) -> None:
        ending = f"FROM subscriptions WHERE {condition}"
        topics = self.sql(f"SELECT DISTINCT queue, topic {ending}", parameters).fetchall()
        for queue, topic in topics:
            self.sql(f"DELETE {ending}", parameters)
            self._delete_read(queue, topic)

    def _delete_read(self, queue: str, topic: str) -> None:
        oldest = f"SELECT coalesce(min(unread), 1e18) FROM subscriptions WHERE {_TOPIC}"
        self.sql(f"DELETE FROM messages WHERE {_TOPIC} AND number < ({oldest})", (queue, topic))
