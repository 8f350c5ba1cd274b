// The admin API, and the parts of its JSON that the page reads. `src/api/` describes each field.

/**
 * @typedef {"closed" | "open" | "half_open"} State
 * @typedef {"observing" | "enforcing" | "mixed" | "paused" | "unguarded"} Mode
 * @typedef {"enforcing" | "unknown" | "safe" | "doubtful" | "unsafe"} Verdict
 * @typedef {{pod?: string, netns?: number}} Who
 * @typedef {{state: State, reason: string, since: string, retry_in_ms: number | null, forced: boolean,
 *   earlier?: [string, string][], known_since?: string}} Circuit
 * @typedef {Circuit & {name: string, target: string, effect: string, callers: string[], callers_total: number}} Outage
 * @typedef {Circuit & {address: string, names: string[]}} Backend
 * @typedef {{total: number, steered_to: number, failed: Backend[]}} Backends
 * @typedef {Circuit & Who & {address: string, names: string[], steered_to?: string, backends?: Backends,
 *   refusing: boolean, enforced: boolean, refused: number, would_refuse: number}} Address
 * @typedef {Circuit & {url: string, pool: string, active: boolean, enabled: boolean, dns?: string,
 *   addresses: Address[]}} Endpoint
 * @typedef {{name: string, mode: Mode, verdict: Verdict, stopped: number, would_stop: number,
 *   succeeded: number, saved_ms: number, summary: string}} Safety
 * @typedef {{verdict: Verdict, summary: string, upstreams: (Safety & {kind: string})[]}} Report
 * @typedef {{program: string | null, pid: number | null, pod: string | null, names: string[], address: string,
 *   waited_ms: number, state: "connecting" | "unacknowledged" | "unanswered" | "mid_answer" | "trickling",
 *   bytes_per_second: number | null, may_be_idle: boolean}} Wait
 * @typedef {{name: string, listen: string | null, mode: Mode, stopped: number, would_stop: number,
 *   endpoints: Endpoint[]}} Upstream
 * @typedef {{state: "paused" | "open" | "closed", target?: string, since: string, reason: string | null,
 *   by: string | null, fleet: boolean, ends_in_ms: number | null}} Hold
 * @typedef {Who & {layer: "connect" | "xdp" | "proxy", pid: number, processes: number, command: string,
 *   user?: string, cgroup?: string, unit?: string, source?: string, address: string | null, names: string[],
 *   refused: number, steered: number, freed: number, last: string}} Caller
 * @typedef {{mode: Mode, observe_only: boolean, holds: Hold[], keeps_holds: boolean, version: string,
 *   now: string, started: string, config_error: string | null, problems: string[], cgroup: string | null,
 *   xdp: string[], http_control: boolean, upstreams: Upstream[], discovered: Address[], unlisted?: Safety,
 *   services?: {left_alone: {name: string, why: string}[]}, callers: Caller[], down: Outage[], report: Report,
 *   waits: {waits: Wait[], total: number}, left_out: {down: number, circuits: number, report: number},
 *   last_event: number}} Status
 * @typedef {Who & {id: number, at: string, kind: string, target?: string, names?: string[], from?: State,
 *   to?: State, reason: string}} Entry
 * @typedef {{at: string, stopped: number, would_stop: number}} Sample
 * @typedef {Sample & {succeeded?: number, failed?: number}} Traffic
 * @typedef {Circuit & Who & {target: string, names?: string[], steered_to?: string, refusing: boolean,
 *   backends?: Backends, outcomes: {at: string, what: string}[]}} Explained
 * @typedef {{targets: string[], settings: {key: string, value: unknown, origin: string}[]}} Policy
 * @typedef {{target: string, mode: Mode, now: string, since: string, refused: number, rejected: number,
 *   would_stop: number, steered: number, freed: number, down: Outage[], circuits: Explained[], callers: Caller[],
 *   holds: Hold[], policies: Policy[], notes: string[], traffic: Traffic[], events: Entry[]}} Explanation
 * @typedef {{message: string, notes: string[]}} Done
 */

/** An agent that has not begun to answer by then is taken for frozen. A slow link gets longer for the rest. */
const HEAD_TIMEOUT_MS = 4000;
const BODY_TIMEOUT_MS = 60_000;

/** The agent has answered, and said no. Any other error means that it has not answered. */
export class Refusal extends Error {
  /** @param {string} message @param {number} status */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** @param {string} path @param {RequestInit} [options] */
export async function call(path, options) {
  const silence = new AbortController();
  const timer = setTimeout(() => silence.abort(), HEAD_TIMEOUT_MS);
  const signal = AbortSignal.any([silence.signal, AbortSignal.timeout(BODY_TIMEOUT_MS)]);
  const response = await fetch(`api/${path}`, { ...options, signal }).finally(() => clearTimeout(timer));
  const body = await response.json();
  if (!response.ok) throw new Refusal(body.error, response.status);
  return body;
}

/** @param {string} path @param {string} token @param {object} body @returns {Promise<Done>} */
export function command(path, token, body = {}) {
  // A header cannot carry such a token, so it cannot be the right one.
  if (/[^ -~]/.test(token)) return Promise.reject(new Refusal("wrong token", 401));
  const headers = { authorization: `Bearer ${token}`, from: "the dashboard" };
  return call(path, { method: "POST", headers, body: JSON.stringify(body) });
}
