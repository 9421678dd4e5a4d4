// Each queue and each dead job gets its nodes once, and a refresh only changes their text, so the
// reader keeps their selection, focus and open entries. Details are fetched when they are opened.
// Names and errors are only ever set as text.

const byId = (id) => document.getElementById(id);
const copyOf = (template) => byId(template).content.firstElementChild.cloneNode(true);
// Without the page's own credentials, which fetch refuses in a URL.
const here = location.origin + location.pathname.replace(/\/$/, "");
const rows = new Map();
const MOST_NEWER_ROWS = 1000; // The most that refreshes may add to a dead list.
const LONGEST_WHOLE_NAME = 100;
let outageSince = null;

// Text

// Control characters and direction marks. Joiners are left, since scripts and emoji need them.
const UNSEEN = /(?![\u200c\u200d])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
const visible = (text) => text.replace(UNSEEN, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);
const visibleLines = (text) => text.split(/\r?\n/).map((line) => line.split("\t").map(visible).join("\t")).join("\n");

// For comparing, whatever the case and however accents are encoded. "İ" is the capital of an "i".
const folded = (text) => text.normalize("NFKC").toLowerCase().replaceAll("i\u0307", "i").toUpperCase().normalize();

function shellWord(text) {
  if (/^[\w@%+=:,./-]+$/.test(text)) return text;
  if (visible(text) === text) return `'${text.replaceAll("'", "'\\''")}'`;
  const hex = (byte) => `\\x${byte.toString(16).padStart(2, "0")}`;
  const bytes = (c) => [...new TextEncoder().encode(c)].map(hex).join("");
  return `$'${text.replace(/[\\']/g, "\\$&").replace(UNSEEN, bytes)}'`;
}

function count(number) {
  return number.toLocaleString("en", number < 1e6 ? {} : { notation: "compact", maximumSignificantDigits: 3 });
}

function duration(seconds) {
  const units = [["d", 86400], ["h", 3600], ["min", 60]];
  const [unit, size] = units.find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.floor(seconds / size)} ${unit}`;
}

const moment = (seconds) => (seconds ? new Date(seconds * 1000).toLocaleString() : "time not recorded");

// Changing the page under the reader

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && (node.contains(selection.anchorNode) || node.contains(selection.focusNode));
}

function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// A long name shows a line of its start and a line of its end, and all of it after a click.
function setName(node, name) {
  node.title = node.textContent = visible(name);
  const letters = [...node.title];
  if (letters.length <= LONGEST_WHOLE_NAME) return;
  const halves = copyOf("long-name");
  halves.firstChild.textContent = letters.splice(0, letters.length / 2).join("");
  halves.lastChild.textContent = letters.join("");
  halves.onclick = () => halves.classList.toggle("shortened");
  node.replaceChildren(halves);
}

// Keeps `views`, a map by key, and their nodes after `head` in step with `items`. A node is never
// moved, since that drops its focus, and one that the reader is using stays when its item has gone.
function showList(head, views, items, keyOf, View) {
  const listed = new Set();
  let previous = head;
  for (const item of items) {
    const key = keyOf(item);
    if (!views.has(key)) {
      views.set(key, new View(item));
      previous.after(views.get(key).node);
    }
    views.get(key).update(item);
    previous = views.get(key).node;
    listed.add(key);
  }
  for (const [key, view] of views) {
    if (listed.has(key)) continue;
    if (view.node.open || view.node.contains(document.activeElement) || isSelected(view.node)) {
      view.update(null);
    } else {
      view.node.remove();
      views.delete(key);
    }
  }
}

// Queues and their dead jobs

class QueueRow {
  constructor({ name }) {
    this.name = name;
    this.node = copyOf("queue");
    this.cells = this.node.querySelectorAll("td");
    this.link = this.node.querySelector("a");
    this.hash = `#dead=${encodeURIComponent(name)}`;
    this.deadList = null;
    setName(this.node.querySelector("bdi"), name);
    this.link.onclick = () => this.openDeadList();
  }

  update(listed) {
    const queue = listed ?? { waiting: 0, delayed: 0, held: 0, dead: 0, done: 0 };
    this.node.querySelector(".removed").hidden = Boolean(listed);
    this.dead = queue.dead;
    ["waiting", "delayed", "held", "dead", "done"].forEach((state, index) => {
      setText(state === "dead" ? this.link : this.cells[index], count(queue[state]));
      this.cells[index].className = queue[state] ? "" : "zero";
    });
    setText(this.cells[5], queue.waiting ? duration(queue.oldest_wait) : "");
    if (queue.dead) this.link.href = this.hash;
    else if (document.activeElement !== this.link) this.link.removeAttribute("href");
  }

  openDeadList() {
    if (!this.deadList) {
      this.deadList = new DeadList(this);
      this.node.append(this.deadList.node);
    }
    reporting(() => this.deadList.load()).then(() => this.node.scrollIntoView({ block: "nearest" }));
  }

  closeDeadList() {
    this.deadList.node.remove();
    this.deadList = null;
    this.link.focus();
    if (location.hash === this.hash) history.replaceState(null, "", "#");
  }
}

const deadJobKey = (job) => `${job.time} ${job.id}`;

// A row stays for as long as its job is dead, so the list grows as more jobs die.
class DeadList {
  constructor(row) {
    this.row = row;
    this.node = copyOf("dead-list");
    this.jobs = new Map();
    this.olderPages = 0; // Pages that were asked for and are not yet shown.
    this.room = MOST_NEWER_ROWS;
    this.loading = Promise.resolve();
    const command = `callq jobs requeue --store ${shellWord(here)} -- ${shellWord(row.name)}`;
    this.node.querySelector("code").textContent = command;
    this.node.querySelector(".hide").onclick = () => row.closeDeadList();
    this.node.querySelector(".behind button").onclick = () => {
      row.closeDeadList();
      row.link.click();
    };
    this.node.querySelector(".more").onclick = () => {
      this.olderPages++;
      reporting(() => this.load());
    };
  }

  async refresh() {
    // Jobs can come and go while their number stays the same.
    const isStale = outageSince || this.total !== this.row.dead || Date.now() - this.loadedAt > 10000;
    if (isStale) await this.load();
    for (const job of this.jobs.values()) await job.loadIfOpen();
  }

  // Loads run one at a time, or a slow reply would undo a later one.
  load() {
    return (this.loading = this.loading.catch(() => {}).then(() => this.show()));
  }

  async show() {
    if (this.isBehind) return;
    const [total, olderPages] = [this.row.dead, this.olderPages];
    const { jobs, hasOlder } = await this.fetchJobs(olderPages);
    [this.total, this.loadedAt] = [total, Date.now()];
    this.olderPages -= olderPages;
    this.isBehind = !jobs;
    if (jobs) showList(this.node.querySelector(".behind"), this.jobs, jobs, deadJobKey, DeadJob);
    this.node.querySelector(".behind").hidden = !this.isBehind;
    this.node.querySelector(".none").hidden = this.isBehind || jobs.length > 0;
    this.node.querySelector(".more").hidden = !hasOlder;
  }

  // Fetches from the newest job to the oldest one shown, and `olderPages` further. Returns no
  // `jobs` if there would be too many rows.
  async fetchJobs(olderPages) {
    const queue = this.row.name;
    const oldest = Math.min(...[...this.jobs.values()].map((view) => view.job.time));
    const jobs = [];
    let older = 0;
    while (jobs.length <= this.room) {
      const { jobs: page, page_size: size } = await get("status/dead", { queue, skip: jobs.length });
      for (const job of page) {
        if (job.time <= oldest && !this.jobs.has(deadJobKey(job))) {
          if (older >= olderPages * size && jobs.length >= size) return { jobs, hasOlder: true };
          older++;
          this.room++;
        }
        jobs.push({ queue, ...job });
      }
      if (page.length < size) return { jobs, hasOlder: false };
    }
    return {};
  }
}

class DeadJob {
  constructor(job) {
    this.job = job;
    this.node = copyOf("dead-job");
    const attempts = `${job.attempts} ${job.attempts === 1 ? "attempt" : "attempts"}`;
    setName(this.node.querySelector(".id"), job.id);
    for (const [part, text] of [["error", job.error], ["when", `${attempts}, ${moment(job.time)}.`]]) {
      const node = this.node.querySelector(`.${part}`);
      node.title = node.textContent = visible(text);
    }
    this.node.ontoggle = () => reporting(() => this.loadIfOpen());
  }

  update(job) {
    this.node.querySelector(".unlisted").hidden = Boolean(job);
  }

  async loadIfOpen() {
    if (!this.node.open || this.isLoaded) return;
    const { queue, id } = this.job;
    const { failures } = await get("status/failures", { queue, id });
    if (this.isLoaded) return; // A refresh loaded the failures meanwhile.
    const sections = failures.map((failure) => {
      const section = copyOf("failure");
      section.querySelector("h3").textContent = moment(failure.time);
      section.querySelector("pre").textContent = visibleLines(failure.text);
      return section;
    });
    this.node.querySelector(".failures").replaceChildren(...(sections.length ? sections.reverse() : ["It has been removed."]));
    this.isLoaded = true;
  }
}

function applyFilter() {
  const wanted = folded(byId("filter").value.trim());
  for (const row of rows.values()) {
    const hasDead = row.dead > 0 || row.deadList;
    row.node.hidden = !folded(row.name).includes(wanted) || (byId("only-dead").checked && !hasDead);
  }
  byId("empty").hidden = [...rows.values()].some((row) => !row.node.hidden);
  setText(byId("empty"), rows.size ? "No queue matches." : "No queues yet.");
}

function followLink() {
  const row = [...rows.values()].find((row) => row.hash === location.hash);
  if (row && !row.deadList) row.openDeadList();
}

// The server

class Refused extends Error {}

// Throws an error that says what is unreachable, in words of our own: a reply may be a proxy's.
async function get(path, query = {}) {
  const server = `The callq server at ${location.host}`;
  const options = { headers: { "X-Requested-With": "fetch" }, signal: AbortSignal.timeout(10000) };
  const response = await fetch(`${here}/${path}?${new URLSearchParams(query)}`, options).catch(() => null);
  if (response?.status === 401) throw new Refused(`${server} has refused this page's token`);
  const data = await response?.json().catch(() => null);
  if (response?.ok && data) return data;
  if (data?.store && data.error) throw new Error(`The store ${data.store} has been unreachable`, { cause: data.error });
  throw new Error(`${server} has been unreachable`, { cause: response && `the reply was HTTP ${response.status}` });
}

// Runs `action`, and shows the notice if it fails. Returns the error, if any.
async function reporting(action) {
  try {
    await action();
  } catch (error) {
    outageSince ??= new Date();
    const why = error.cause ? ` (${visible(error.cause)})` : "";
    const text = `${error.message} since ${outageSince.toLocaleString()}${why}. These figures are out of date.`;
    setText(byId("problem").firstChild, text);
    byId("problem").lastChild.hidden = !(error instanceof Refused);
    byId("problem").hidden = false;
    return error;
  }
}

async function update() {
  const { store, queues } = await get("status");
  const isFirst = rows.size === 0;
  setText(byId("store"), store);
  showList(document.querySelector("thead"), rows, queues, (queue) => queue.name, QueueRow);
  applyFilter();
  if (isFirst) followLink();
  for (const row of rows.values()) await row.deadList?.refresh();
  outageSince = null;
  byId("problem").hidden = true;
}

async function refresh() {
  const error = document.hidden ? null : await reporting(update);
  if (!(error instanceof Refused)) setTimeout(refresh, 1000);
}

byId("command").textContent = `callq jobs --store ${shellWord(here)}`;
byId("filter").oninput = byId("only-dead").onchange = () => {
  applyFilter();
  scrollTo(0, 0);
};
byId("problem").lastChild.onclick = () => location.reload();
addEventListener("hashchange", followLink);
new ResizeObserver(() => {
  const { height } = byId("controls").getBoundingClientRect();
  document.documentElement.style.setProperty("--controls-height", `${Math.floor(height)}px`);
}).observe(byId("controls"));
refresh();
