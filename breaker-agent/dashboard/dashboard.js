// Polls the agent, and draws the page that the address names, under a header that is always in view.

import { holdStill } from "./aim.js";
import { Refusal, call } from "./api.js";
import { CircuitPage } from "./circuit.js";
import { ControlDialog, TokenForm } from "./controls.js";
import { Overview } from "./overview.js";
import { h, render } from "./vendor/preact.mjs";
import { clock, join, sentence } from "./words.js";

/** @import {Done, Entry, Explanation, Sample, Status} from "./api.js" */
/** @import {Request} from "./parts.js" */

const POLL_MS = 1000;
/** What is older is marked as such, as after the tab or the machine has slept. */
const OLD_MS = 6000;
const MESSAGE_MS = 15_000;
/** The agent adds a sample to its history this often. */
const HISTORY_MS = 5000;
const MAX_EVENTS = 100;
const MODES = {
  enforcing: "Enforcing",
  mixed: "Partly enforcing",
  observing: "Observing: nothing is stopped",
  paused: "Paused: nothing is stopped",
  unguarded: "Not guarding: no connection is refused",
};

/** All that the page is drawn from. The token is kept nowhere else, so it is gone with the page. */
const state = {
  status: /** @type {Status | undefined} */ (undefined),
  events: /** @type {Entry[]} */ ([]),
  history: /** @type {Sample[]} */ ([]),
  /** It is missing on the first page. */
  explained: /** @type {{target: string, explanation: Explanation | string} | undefined} */ (undefined),
  isUnreachable: false,
  /** When the status and the history last arrived, by the browser's clock. */
  heardAt: 0,
  historyAt: 0,
  filter: "",
  token: "",
  request: /** @type {Request | undefined} */ (undefined),
  /** The answer to a command. `holds` are those that were in force just after it. */
  message: /** @type {{text: string, at: number, holds?: string} | undefined} */ (undefined),
};
/** Counts the refreshes, so that a slow one cannot overwrite a later one. */
let turns = 0;

function isStale() {
  return state.isUnreachable || Date.now() - state.heardAt > OLD_MS;
}

/** @param {Partial<typeof state>} changes */
function update(changes) {
  Object.assign(state, changes);
  const { status, isUnreachable, explained } = state;
  const down = status && !isUnreachable ? status.down.length + status.left_out.down : 0;
  const warning = isUnreachable ? "unreachable" : join([down > 0 && `${down} down`, status?.mode === "unguarded" && "not guarding"]);
  document.title = join([warning && `(${warning})`, explained && `${explained.target} –`, "breaker-agent"], " ");
  holdStill(() => render(page(down), /** @type {Element} */ (document.getElementById("page"))));
}

/** @param {number} down */
function page(down) {
  const { status, explained, token, request } = state;
  const ask = status?.http_control && token ? (/** @type {Request} */ it) => update({ request: it }) : undefined;
  const onClose = (/** @type {Done | undefined} */ done) => {
    update({ request: undefined, ...(done && { message: { text: [done.message, ...done.notes].map(sentence).join(" "), at: Date.now() } }) });
    refresh();
  };
  const onFilter = (/** @type {string} */ filter) => {
    update({ filter });
    refresh();
  };
  const content = status && (explained ? h(CircuitPage, { status, ...explained, ask }) : h(Overview, { ...state, status, ask, onFilter }));
  return [
    header(down, ask),
    h("main", { class: isStale() ? "stale" : "", tabIndex: -1 }, content, status && about(status)),
    request && h(ControlDialog, { request, token, keepsHolds: status?.keeps_holds ?? true, onWrongToken: () => update({ token: "" }), onClose }),
  ];
}

/** @param {number} down @param {((request: Request) => void) | undefined} ask */
function header(down, ask) {
  const status = isStale() ? undefined : state.status;
  const mode = status ? join([MODES[status.mode], status.observe_only && "(observe_only)"], " ") : "Unknown";
  const isPaused = status?.holds.some((it) => it.state === "paused" && !it.fleet);
  const onUnlock = (/** @type {string} */ token) => {
    update({ token, message: { text: "The controls are unlocked.", at: Date.now() } });
    // The field has gone, and a second Enter must not land on a button.
    document.getElementById("message")?.focus();
  };
  return h("header", null,
    h("div", { class: "bar" },
      h("h1", null, "breaker-agent"),
      h("p", { id: "mode", class: status?.mode, role: "status" }, mode),
      h("p", { id: "count", class: "state open", role: "status" }, status && down > 0 && h("a", { href: "#/", onClick: () => scrollTo(0, 0) }, `${down} down`)),
      state.status?.http_control && !ask && h(TokenForm, { onUnlock }),
      ask && h("button", { type: "button", onClick: () => ask({ action: isPaused ? "resume" : "pause" }) }, isPaused ? "Resume…" : "Pause…"),
      h("p", { id: "message", role: "status", tabIndex: -1 }, ask && status && state.message?.text)),
    banners());
}

function banners() {
  const { status, isUnreachable } = state;
  const age = status && `What follows is from ${clock(status.now)}.`;
  const texts = {
    unreachable: isUnreachable && join(["The agent is unreachable. A stopped or frozen agent refuses nothing.", age], " "),
    old: !isUnreachable && isStale() && age && `${age} The agent is being asked again.`,
    problems: status?.problems.join("\n"),
    "config-error": status?.config_error && `The config file is broken, and the last good one runs on.\n${status.config_error}`,
  };
  const shown = Object.entries(texts).flatMap(([id, text]) => (text ? h("p", { id, key: id, class: "banner", role: "alert" }, text) : []));
  return shown.length > 0 && h("div", { id: "banners", tabIndex: 0, role: "group", "aria-label": "Warnings" }, shown);
}

/** @param {Status} status */
function about({ version, cgroup, xdp, started, http_control }) {
  const guarding = `Version ${version}, guarding ${join([cgroup ?? "no cgroup", ...xdp])} since ${new Date(started).toLocaleString()}.`;
  return h("p", { class: "note" }, join([guarding, !http_control && "This page is read-only until admin.token_file is set."], " "));
}

/** What the page of the address's target shows, if the address names one. */
async function explainTarget() {
  const [, encoded] = location.hash.match(/^#\/circuit\/(.+)/) ?? [];
  if (!encoded) return undefined;
  // This decodes as the agent does, and takes a mistyped escape as it stands.
  const query = new URLSearchParams(`target=${encoded.replaceAll("+", "%2B").replaceAll("&", "%26")}`);
  const explanation = await call(`explain?${query}`).catch((error) => {
    if (error instanceof Refusal) return sentence(error.message);
    throw error;
  });
  return { target: query.get("target") ?? "", explanation };
}

/** The answer to a command goes once the holds have changed again, or it would outlast its truth. @param {Status} status */
function currentMessage(status) {
  const { message } = state;
  const holds = JSON.stringify(status.holds.map((it) => [it.state, it.target, it.fleet]));
  return message && (message.holds ?? holds) === holds && Date.now() - message.at < MESSAGE_MS ? { ...message, holds } : undefined;
}

async function refresh() {
  const turn = ++turns;
  try {
    /** @type {Status} */
    const status = await call(`overview?${new URLSearchParams({ filter: state.filter })}`);
    // The time is given to the second, and its last digit can differ between two answers.
    const isSameRun = state.status && Math.abs(Date.parse(status.started) - Date.parse(state.status.started)) <= 1000;
    const known = isSameRun ? state.events.filter((it) => it.id <= status.last_event) : [];
    const after = Math.max(known.at(-1)?.id ?? 0, status.last_event - MAX_EVENTS);
    const keepsHistory = isSameRun && Date.now() - state.historyAt < HISTORY_MS;
    /** @type {[Entry[], Sample[], typeof state.explained]} */
    const [fresh, history, explained] = await Promise.all([
      after < status.last_event ? call(`events?after=${after}`) : [],
      keepsHistory ? state.history : call("history"),
      explainTarget(),
    ]);
    if (turn !== turns) return;
    // An event from after the status would show a state that the rows do not have yet.
    const events = [...known, ...fresh.filter((it) => it.id > after && it.id <= status.last_event)].slice(-MAX_EVENTS);
    const times = { heardAt: Date.now(), historyAt: keepsHistory ? state.historyAt : Date.now() };
    update({ status, events, history, explained, ...times, isUnreachable: false, message: isSameRun ? currentMessage(status) : undefined });
  } catch {
    if (turn === turns) update({ isUnreachable: true });
  }
}

/** A hidden tab polls too, for its title. The browser slows its timers down, or stops them. */
async function poll() {
  await refresh();
  setTimeout(poll, POLL_MS);
}

function markIfOld() {
  if (state.status && isStale()) update({});
}

setInterval(markIfOld, POLL_MS);
document.addEventListener("visibilitychange", () => {
  markIfOld();
  refresh();
});
addEventListener("hashchange", async () => {
  await refresh();
  document.querySelector("main")?.focus();
  scrollTo(0, 0);
});
poll();
