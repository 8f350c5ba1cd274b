// Polls the agent, and draws the page that the address names, under a header that is always in view.

import { holdStill } from "./aim.js";
import { Refusal, call } from "./api.js";
import { CircuitPage } from "./circuit.js";
import { ControlDialog, TokenForm } from "./controls.js";
import { Overview } from "./overview.js";
import { outages } from "./rows.js";
import { h, render } from "./vendor/preact.mjs";
import { clock, join, sentence } from "./words.js";

/** @import {Done, Entry, Explanation, Sample, Status} from "./api.js" */
/** @import {Request} from "./parts.js" */

const POLL_MS = 1000;
const MAX_EVENTS = 1000;
const MODES = {
  enforcing: "Enforcing",
  mixed: "Partly enforcing",
  observing: "Observing: nothing is stopped",
  paused: "Paused: nothing is stopped",
};

/** All that the page is drawn from. The token is kept nowhere else, so it is gone with the page. */
const state = {
  status: /** @type {Status | undefined} */ (undefined),
  events: /** @type {Entry[]} */ ([]),
  history: /** @type {Sample[]} */ ([]),
  /** It is missing on the first page. */
  explained: /** @type {{target: string, explanation: Explanation | string} | undefined} */ (undefined),
  isUnreachable: false,
  filter: "",
  token: "",
  request: /** @type {Request | undefined} */ (undefined),
  message: "",
};
/** Counts the refreshes, so that a slow one cannot overwrite a later one. */
let turns = 0;

/** @param {Partial<typeof state>} changes */
function update(changes) {
  Object.assign(state, changes);
  const down = state.status && !state.isUnreachable ? outages(state.status).length : 0;
  document.title = join([down > 0 && `(${down} down)`, state.explained && `${state.explained.target} –`, "breaker-agent"], " ");
  holdStill(() => render(page(down), /** @type {Element} */ (document.getElementById("page"))));
}

/** @param {number} down */
function page(down) {
  const { status, explained, isUnreachable, token, request } = state;
  const ask = status?.http_control && token ? (/** @type {Request} */ it) => update({ request: it }) : undefined;
  const onClose = (/** @type {Done | undefined} */ done) => {
    update({ request: undefined, ...(done && { message: [done.message, ...done.notes].map(sentence).join(" ") }) });
    refresh();
  };
  const content = status && (explained ? h(CircuitPage, { status, ...explained, ask }) : h(Overview, { ...state, status, ask, onFilter: (filter) => update({ filter }) }));
  return [
    header(down, ask),
    h("main", { class: isUnreachable ? "stale" : "", tabIndex: -1 }, banners(), content, status && about(status)),
    request && h(ControlDialog, { request, token, keepsHolds: status?.keeps_holds ?? true, onWrongToken: () => update({ token: "" }), onClose }),
  ];
}

/** @param {number} down @param {((request: Request) => void) | undefined} ask */
function header(down, ask) {
  const status = state.isUnreachable ? undefined : state.status;
  const mode = status ? join([MODES[status.mode], status.observe_only && "(observe_only)"], " ") : "Unknown";
  const isPaused = status?.holds.some((it) => it.state === "paused" && !it.fleet);
  const onUnlock = (/** @type {string} */ token) => {
    update({ token, message: "The controls are unlocked." });
    // The field has gone, and a second Enter must not land on a button.
    document.getElementById("message")?.focus();
  };
  return h("header", null,
    h("h1", null, "breaker-agent"),
    h("p", { id: "mode", class: status?.mode, role: "status" }, mode),
    h("p", { id: "count", class: "state open", role: "status" }, down > 0 && h("a", { href: "#/", onClick: () => scrollTo(0, 0) }, `${down} down`)),
    state.status?.http_control && !ask && h(TokenForm, { onUnlock }),
    ask && h("button", { type: "button", onClick: () => ask({ action: isPaused ? "resume" : "pause" }) }, isPaused ? "Resume…" : "Pause…"),
    h("p", { id: "message", role: "status", tabIndex: -1 }, ask && state.message));
}

function banners() {
  const { status, isUnreachable } = state;
  const texts = {
    unreachable: isUnreachable && join(["The agent is unreachable. A stopped or frozen agent refuses nothing.", status && `What follows is from ${clock(status.now)}.`], " "),
    problems: status?.problems.join("\n"),
    "config-error": status?.config_error && `The config file is broken, and the last good one runs on.\n${status.config_error}`,
  };
  return Object.entries(texts).map(([id, text]) => text && h("p", { id, key: id, class: "banner", role: "alert" }, text));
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

async function refresh() {
  const turn = ++turns;
  try {
    /** @type {Status} */
    const status = await call("status");
    // The time is given to the second, and its last digit can differ between two answers.
    const isSameRun = state.status && Math.abs(Date.parse(status.started) - Date.parse(state.status.started)) <= 1000;
    const known = isSameRun ? state.events : [];
    const newest = known.at(-1)?.id ?? 0;
    /** @type {[Entry[], Sample[], typeof state.explained]} */
    const [fresh, history, explained] = await Promise.all([call(`events?after=${newest}`), call("history"), explainTarget()]);
    // An event from after the status would show a state that the rows do not have yet.
    const seen = fresh.filter((it) => it.at <= status.now);
    const events = [...(fresh[0]?.id <= newest ? [] : known), ...seen].slice(-MAX_EVENTS);
    if (turn === turns) update({ status, events, history, explained, isUnreachable: false, ...(!isSameRun && { message: "" }) });
  } catch {
    if (turn === turns) update({ isUnreachable: true });
  }
}

async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

addEventListener("hashchange", async () => {
  await refresh();
  document.querySelector("main")?.focus();
  scrollTo(0, 0);
});
poll();
