// Puts the API's values into words.

/** @import {Backends, Caller, Circuit, Hold, Wait, Who} from "./api.js" */

/** Each state has a shape as well as a word, so colour only repeats them. */
export const STATES = { closed: "● closed", open: "✕ open", half_open: "◐ half-open" };
export const MODES = { enforcing: "enforcing", observing: "observing", mixed: "partly enforcing", paused: "paused", unguarded: "not guarding" };

/** @param {number} ms */
export function duration(ms) {
  const seconds = Math.max(0, Math.ceil(ms / 1000));
  if (seconds < 120) return `${seconds} s`;
  const minutes = Math.round(seconds / 60);
  if (minutes < 120) return `${minutes} min`;
  const hours = Math.floor(minutes / 60);
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} days ${hours % 24} h`;
}

/** Milliseconds, from text such as `10m` or `1h 30m`. It is NaN if the text is no duration. @param {string} text */
export function parseDuration(text) {
  /** @type {Record<string, number>} */
  const units = { s: 1e3, m: 6e4, h: 36e5, d: 864e5 };
  const part = /(\d+(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?)?|d(?:ays?)?)(?![a-z])/g;
  const lower = text.toLowerCase();
  const total = [...lower.matchAll(part)].reduce((sum, [, count, unit]) => sum + Number(count) * units[unit[0]], 0);
  return lower.replace(part, "").trim() === "" && total >= 1 && total < Number.MAX_SAFE_INTEGER ? Math.round(total) : NaN;
}

/** With its date, unless that is today. @param {string} time */
export function clock(time) {
  const date = new Date(time);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

/** Both times are the agent's, so the browser's own clock may be wrong. @param {string} time @param {string} now */
export function ago(time, now) {
  return `${duration(Date.parse(now) - Date.parse(time))} ago`;
}

/** @param {number} number @param {string} what */
export function count(number, what) {
  return `${number.toLocaleString()} ${what}${number === 1 ? "" : "s"}`;
}

/** @param {string} text */
export function sentence(text) {
  return /[.?!]$/.test(text) ? text : `${text}.`;
}

/** @param {unknown[]} parts Those that are false or empty are left out. */
export function join(parts, separator = ", ") {
  return parts.filter(Boolean).join(separator);
}

/** @param {string} address @param {string[]} [names] */
export function named(address, names) {
  return names?.length ? `${names[0]} (${address})` : address;
}

/** Whose circuit it is. It is empty for everyone's. @param {Who} caller */
export function who({ pod, netns }) {
  if (pod) return `pod ${pod}`;
  return netns ? `network namespace ${netns}` : "";
}

/** @param {Caller} caller */
export function program({ source, command, pid, processes }) {
  const others = processes > 1 && `and ${processes - 1} more`;
  return source ?? (join([command, pid > 0 && `pid ${pid}`, others], " ") || "a process");
}

/** @param {Caller} caller */
export function job(caller) {
  return join([caller.user && `user ${caller.user}`, who(caller), caller.unit ?? caller.cgroup]);
}

/** @param {Circuit} circuit */
export function nextTrial({ state, forced, retry_in_ms }) {
  if (retry_in_ms === null) return forced ? "none until reset" : "";
  return state === "half_open" ? "now" : `in ${duration(retry_in_ms)}`;
}

/** @param {{steered_to?: string, backends?: Backends}} address */
export function steering({ steered_to, backends }) {
  if (!backends) return steered_to ? `steered to ${steered_to}` : "";
  const failed = `${backends.failed.length} of ${count(backends.total, "backend")} failed`;
  return join([failed, backends.steered_to > 0 && `steered to ${backends.steered_to}`]);
}

/** What TCP shows of it. @param {Wait} wait */
export function describeWait({ state, may_be_idle, bytes_per_second }) {
  return {
    connecting: "connecting",
    unacknowledged: "sent, and not acknowledged",
    unanswered: may_be_idle ? "nothing sent yet, perhaps idle" : "acknowledged, and not answered",
    mid_answer: may_be_idle ? "idle, or stopped in mid-answer" : "stopped in mid-answer",
    trickling: `trickling, at ${bytes_per_second?.toFixed(1)} bytes a second`,
  }[state];
}

/** @param {Hold} hold */
export function describeHold({ state, target, since, reason, by, fleet, ends_in_ms }) {
  const what = state === "paused" ? "Everything is paused" : `${target} is forced ${state}`;
  const given = join([what, fleet && "on the whole fleet", `since ${clock(since)}`, by && `by ${by}`], " ");
  const ends = ends_in_ms === null ? "It has no end." : `${duration(ends_in_ms)} left.`;
  return join([sentence(join([given, reason], ": ")), ends], " ");
}
