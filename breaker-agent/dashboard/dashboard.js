// Polls the admin API and draws it. What the agent sends is only ever set as text, never as markup.

/**
 * The parts of `api.rs` that the page reads.
 * @typedef {"closed" | "open" | "half_open"} State
 * @typedef {{state: State, reason: string, retry_in_ms: number | null, forced: boolean}} Circuit
 * @typedef {Circuit & {address: string, names: string[], steered_to?: string, pod?: string, netns?: number, refusing: boolean, refused: number, would_refuse: number}} Address
 * @typedef {Circuit & {url: string, pool: string, active: boolean, dns?: string, addresses: Address[]}} Endpoint
 * @typedef {{name: string, listen: string | null, rejected: number, would_reject: number, endpoints: Endpoint[]}} Upstream
 * @typedef {{enforcing: boolean, paused: boolean, version: string, now: string, started: string,
 *   config_error: string | null, problems: string[], cgroup: string | null, xdp: string[], http_control: boolean,
 *   upstreams: Upstream[], discovered: Address[]}} Status
 * @typedef {{id: number, at: string, kind: string, target?: string, names?: string[], pod?: string, netns?: number, from?: State, to?: State, reason: string}} Entry
 * @typedef {{at: string, stopped: number, would_stop: number}} Sample
 *
 * One line of the table. `target` is what a command on it names.
 * @typedef {{kind: string, name: string, detail: string, target?: string, who?: string,
 *   circuit?: Circuit, refusing?: boolean, stopped?: number, would?: number}} Row
 */

const POLL_MS = 1000;
const TIMEOUT_MS = 4000;
/** What the agent's history holds. */
const MAX_SPAN_MS = 15 * 60_000;
const SAMPLE_MS = 5000;
const MAX_ROWS = 300;
const MAX_EVENTS = 1000;
const SHOWN_EVENTS = 100;
const LABELS = { closed: "● closed", open: "✕ open", half_open: "◐ half-open" };

/** It stays in this variable alone, so it is gone with the page. */
let token = "";
/** @type {Status | undefined} */
let latest;
/** @type {Entry[]} */
let events = [];
/** Rows are kept from one drawing to the next, so that the keyboard's focus stays. @type {Map<string, HTMLTableRowElement>} */
let lines = new Map();

/** @param {string} id */
function part(id) {
  return /** @type {HTMLInputElement} */ (document.getElementById(id));
}

/** @template {keyof HTMLElementTagNameMap} T @param {T} tag @param {string} className */
function make(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

/** Writing the same text again would end a selection, and be read out again. @param {Element} element @param {string} text */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** @param {string} id @param {string | null} text */
function setBanner(id, text) {
  part(id).hidden = !text;
  setText(part(id), text ?? "");
}

/** Whose circuit it is. Empty for everyone's. @param {{pod?: string, netns?: number}} caller */
function who({ pod, netns }) {
  if (pod) return `pod ${pod}`;
  return netns ? `network namespace ${netns}` : "";
}

/** @param {number} ms */
function duration(ms) {
  const seconds = Math.ceil(ms / 1000);
  return seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
}

/** @param {string} path @param {RequestInit} [options] */
async function call(path, options) {
  const response = await fetch(`api/${path}`, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error, { cause: response.status });
  return body;
}

/** @param {string} path @param {object} body */
async function command(path, body = {}) {
  try {
    const headers = { authorization: `Bearer ${token}` };
    const done = await call(path, { method: "POST", headers, body: JSON.stringify(body) });
    setText(part("message"), [done.message, ...done.notes].join(". "));
  } catch (error) {
    const wrongToken = error instanceof Error && error.cause === 401;
    if (wrongToken) token = "";
    setText(part("message"), wrongToken ? "That token is wrong, so nothing was changed." : String(error));
  }
  await refresh();
}

/** @param {string} address @param {string[]} [names] */
function named(address, names) {
  return names?.length ? `${names[0]} (${address})` : address;
}

/** @param {Address} address @returns {Row} */
function addressRow(address) {
  const { address: name, refusing, refused: stopped, would_refuse: would } = address;
  const detail = [who(address), address.steered_to && `steered to ${address.steered_to}`].filter(Boolean).join(", ");
  return { kind: "address", name: named(name, address.names), detail, target: name, who: who(address), circuit: address, refusing, stopped, would };
}

/** @param {Upstream} upstream @returns {Row[]} */
function upstreamRows({ name, listen, rejected, would_reject, endpoints }) {
  const pool = `${endpoints.filter((endpoint) => endpoint.active).length} of ${endpoints.length} in use`;
  const detail = listen ? `proxy ${listen}, ${pool}` : "";
  const counts = listen ? { stopped: rejected, would: would_reject } : {};
  const below = endpoints.flatMap((endpoint) => {
    const notes = [endpoint.pool === "fallback" && (endpoint.active ? "fallback, in use" : "fallback"), endpoint.dns];
    const row = { kind: "endpoint", name: endpoint.url, detail: notes.filter(Boolean).join(", "), circuit: endpoint };
    return [{ ...row, target: `${name}:${endpoint.url}` }, ...endpoint.addresses.map(addressRow)];
  });
  return [{ kind: "upstream", name, detail, target: name, ...counts }, ...below];
}

/** @param {Row} row */
function isTripped(row) {
  return row.circuit !== undefined && (row.circuit.state !== "closed" || row.refusing === true);
}

/** Each upstream's rows, those in trouble first. @param {Status} status */
function groups(status) {
  const all = status.upstreams.map(upstreamRows);
  const discovered = status.discovered.map(addressRow).toSorted((a, b) => Number(isTripped(b)) - Number(isTripped(a)));
  if (discovered.length > 0) all.push([{ kind: "upstream", name: "Discovered", detail: "not in the config" }, ...discovered]);
  return all.toSorted((a, b) => Number(b.some(isTripped)) - Number(a.some(isTripped)));
}

/** @param {Row} row */
function newLine({ kind, target, who: caller }) {
  const line = make("tr", kind);
  line.append(...["target", "state", "why", "number", "number", "", "controls"].map((name) => make("td", name)));
  line.cells[0].append(make("span", "name"), make("span", "detail"));
  /** @type {[string, string, object][]} */
  const actions = [["Force open", "force", { state: "open" }], ["Force closed", "force", { state: "closed" }], ["Reset", "reset", {}]];
  for (const [label, path, body] of target && !caller ? actions : []) {
    const button = make("button", "", label);
    button.ariaLabel = `${label} ${target}`;
    button.addEventListener("click", () => command(path, { target, ...body }));
    line.cells[6].append(button);
  }
  return line;
}

/** @param {Entry[]} changes One circuit's. @param {State} current @param {number} start @param {number} now */
function timeline(changes, current, start, now) {
  const bar = make("div", "timeline");
  let since = start;
  /** @type {string[]} */
  const words = [];
  for (const { state, until } of [...changes.map((change) => ({ state: change.from, until: Date.parse(change.at) })), { state: current, until: now }]) {
    if (until <= since) continue;
    const stretch = make("span", state ?? current);
    stretch.style.flex = `${until - since} 1 0`;
    stretch.title = `${state} for ${duration(until - since)}`;
    words.push(stretch.title);
    bar.append(stretch);
    since = until;
  }
  return Object.assign(bar, { role: "img", ariaLabel: words.slice(-5).join(", then ") });
}

/** @param {HTMLTableRowElement} line @param {Row} row */
function fill({ cells }, { name, detail, circuit, refusing, stopped, would }) {
  setText(cells[0].children[0], name);
  setText(cells[0].children[1], detail);
  setText(cells[4], stopped === undefined ? "" : stopped.toLocaleString() + (would ? ` (would: ${would.toLocaleString()})` : ""));
  if (!circuit) return;
  const held = refusing && circuit.state !== "open";
  cells[1].className = `state ${held ? "open" : circuit.state}`;
  setText(cells[1], (held ? "✕ refused" : LABELS[circuit.state]) + (circuit.forced ? ", forced" : ""));
  setText(cells[2], circuit.reason);
  const waiting = circuit.retry_in_ms === null ? "" : duration(circuit.retry_in_ms);
  setText(cells[3], circuit.state === "half_open" ? "now" : waiting);
}

/** How far back the timeline and the chart go. @param {Status} status */
function span(status) {
  return Math.min(MAX_SPAN_MS, Date.parse(status.now) - Date.parse(status.started));
}

/** @param {Status} status */
function drawCircuits(status) {
  const all = groups(status);
  const wanted = part("filter").value.trim().toLowerCase();
  /** @param {Row} row */
  const matches = (row) => `${row.target} ${row.name} ${row.who ?? ""}`.toLowerCase().includes(wanted);
  const rows = all.flatMap(([head, ...rest]) => {
    const kept = matches(head) ? rest : rest.filter(matches);
    return kept.length > 0 ? [head, ...kept] : [];
  });
  const changes = Map.groupBy(events.filter((event) => event.to), (event) => `${event.target} ${who(event)}`);
  const [now, kept, body] = [Date.parse(status.now), lines, part("circuits")];
  lines = new Map();
  for (const row of rows.slice(0, MAX_ROWS)) {
    const circuit = `${row.target} ${row.who ?? ""}`;
    // An address is listed under each endpoint that shares it.
    let key = circuit;
    while (lines.has(key)) key += "+";
    const line = kept.get(key) ?? newLine(row);
    fill(line, row);
    if (row.circuit) line.cells[5].replaceChildren(timeline(changes.get(circuit) ?? [], row.circuit.state, now - span(status), now));
    lines.set(key, line);
  }
  const focused = document.activeElement;
  if ([...lines.values()].some((line, index) => body.children[index] !== line) || body.children.length !== lines.size) {
    body.replaceChildren(...lines.values());
    if (focused instanceof HTMLElement) focused.focus();
  }
  const circuits = all.flat().filter((row) => row.circuit);
  const tripped = circuits.filter(isTripped).length;
  setText(part("summary"), `${tripped} of ${circuits.length} tripped`);
  setText(part("timeline-title"), `Last ${duration(span(status))}`);
  const empty = all.length === 0 ? "No upstream is listed, and no address has been discovered." : "Nothing matches the filter.";
  const cut = rows.length > MAX_ROWS ? `The first ${MAX_ROWS} of ${rows.length} rows. The filter finds the others.` : "";
  setText(part("circuits-note"), rows.length === 0 ? empty : cut);
  document.title = tripped > 0 ? `(${tripped} tripped) breaker-agent` : "breaker-agent";
}

/** @param {Sample[]} totals */
function drawRefusals(totals) {
  const steps = totals.slice(1).map(({ at, stopped, would_stop }, index) => ({
    at,
    // The totals fall when a reload removes an upstream.
    stopped: Math.max(0, stopped - totals[index].stopped),
    would: Math.max(0, would_stop - totals[index].would_stop),
  }));
  const peak = Math.max(0, ...steps.map((step) => step.stopped + step.would));
  const columns = steps.map((step) => {
    const column = make("div", "");
    column.title = `${new Date(step.at).toLocaleTimeString()}: ${step.stopped} stopped, ${step.would} would have been`;
    for (const kind of /** @type {const} */ (["stopped", "would"])) {
      column.appendChild(make("span", kind)).style.height = `${(100 * step[kind]) / (peak || 1)}%`;
    }
    return column;
  });
  const padding = Array.from({ length: Math.max(0, 24 - columns.length) }, () => make("div", ""));
  part("refusals").replaceChildren(...padding, ...columns);
  /** @param {"stopped" | "would"} kind */
  const sum = (kind) => steps.reduce((total, step) => total + step[kind], 0).toLocaleString();
  setText(part("refusals-summary"), `${sum("stopped")} stopped, ${sum("would")} would have been; at most ${peak.toLocaleString()} in ${duration(SAMPLE_MS)}`);
  setText(part("refusals-start"), `${duration((padding.length + columns.length) * SAMPLE_MS)} ago`);
}

function drawEvents() {
  const shown = events.slice(-SHOWN_EVENTS).toReversed().map(({ at, kind, target, names, to, reason, ...caller }) => {
    const line = make("tr", "");
    line.append(
      make("td", "", new Date(at).toLocaleTimeString()),
      make("td", "target", named(target ?? "", names) + (who(caller) ? ` (${who(caller)})` : "")),
      to ? make("td", `state ${to}`, LABELS[to]) : make("td", "", kind),
      make("td", "why", reason),
    );
    return line;
  });
  part("events").replaceChildren(...shown);
}

/** @param {Status} status */
function drawHeader(status) {
  const [label, tone] = status.paused ? ["Paused: nothing is stopped", "half_open"]
    : status.enforcing ? ["Enforcing", "closed"] : ["Observing: nothing is stopped", "half_open"];
  setText(part("mode"), label);
  part("mode").className = tone;
  const unlocked = status.http_control && token !== "";
  document.body.classList.toggle("unlocked", unlocked);
  part("unlock").hidden = unlocked || !status.http_control;
  part("pause").hidden = !unlocked;
  setText(part("pause"), status.paused ? "Resume" : "Pause");
  setBanner("config-error", status.config_error && `The config file is broken, and the last good one runs on.\n${status.config_error}`);
  setBanner("problems", status.problems.join("\n"));
  const places = [status.cgroup ?? "no cgroup", ...status.xdp].join(", ");
  const access = status.http_control ? "" : " This page is read-only until admin.token_file is set.";
  setText(part("about"), `Version ${status.version}, guarding ${places} since ${new Date(status.started).toLocaleString()}.${access}`);
}

async function refresh() {
  try {
    /** @type {Status} */
    const status = await call("status");
    // The time is given to the second, and its last digit can differ between two answers.
    const restarted = !latest || Math.abs(Date.parse(status.started) - Date.parse(latest.started)) > 1000;
    const newest = () => events.at(-1)?.id ?? 0;
    if (restarted) events = [];
    /** @type {[Entry[], Sample[]]} */
    const [fresh, totals] = await Promise.all([call(`events?after=${newest()}`), call("history")]);
    const unseen = fresh.filter((event) => event.id > newest());
    events = [...events, ...unseen].slice(-MAX_EVENTS);
    latest = status;
    drawHeader(status);
    drawCircuits(status);
    drawRefusals(totals);
    if (restarted || unseen.length > 0) drawEvents();
    setBanner("unreachable", null);
  } catch (error) {
    const shown = latest ? ` What follows is from ${new Date(latest.now).toLocaleTimeString()}.` : "";
    setBanner("unreachable", `The agent is unreachable (${error}). A stopped or frozen agent refuses nothing.${shown}`);
    setText(part("mode"), "Unknown");
    part("mode").className = "";
  }
  document.body.classList.toggle("stale", !part("unreachable").hidden);
}

async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

part("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  [token, part("token").value] = [part("token").value.trim(), ""];
  if (latest) drawHeader(latest);
  part("pause").focus();
});
part("pause").addEventListener("click", () => command(latest?.paused ? "resume" : "pause"));
part("filter").addEventListener("input", () => latest && drawCircuits(latest));
poll();
