// The token's form, and the dialog through which every command goes. The dialog is given its target
// when it opens, so nothing that happens on the page behind it can change what it acts on.

import { Refusal, command } from "./api.js";
import { Component, h } from "./vendor/preact.mjs";
import { duration, join, parseDuration, sentence } from "./words.js";

/** @import {Done} from "./api.js" */
/** @import {Request} from "./parts.js" */
/** @typedef {NonNullable<Request["action"]>} Action */

const CHOICES = { open: "Force open", closed: "Force closed", reset: "Reset" };

/** @param {unknown} error */
function isWrongToken(error) {
  return error instanceof Refusal && error.status === 401;
}

/** @param {unknown} error */
function explain(error) {
  if (error instanceof Refusal) return `Nothing was changed: ${sentence(error.message)}`;
  return "The agent did not answer. The page will show whether the command got through.";
}

/** @extends {Component<{onUnlock: (token: string) => void}, {error?: string}>} */
export class TokenForm extends Component {
  /** @param {Event & {currentTarget: HTMLFormElement}} event */
  async submit(event) {
    event.preventDefault();
    const token = String(new FormData(event.currentTarget).get("token")).trim();
    try {
      await command("authorize", token);
      this.props.onUnlock(token);
    } catch (error) {
      this.setState({ error: isWrongToken(error) ? "That token is wrong." : "The token could not be checked, since the agent did not answer." });
    }
  }

  render() {
    return h("form", { id: "unlock", onSubmit: this.submit.bind(this) },
      h("label", { for: "token" }, "Token"),
      h("input", { id: "token", name: "token", type: "password", autocomplete: "off", required: true, "aria-describedby": "token-error" }),
      h("button", null, "Unlock controls"),
      h("span", { id: "token-error", class: "error", role: "alert" }, this.state.error));
  }
}

/** What confirming will do, and the words on the button that does it.
 * @param {Action} action @param {string} name @param {number | null} lasts */
function consequence(action, name, lasts) {
  const until = (/** @type {string} */ lifted) => (lasts ? `for ${duration(lasts)}` : `until it is ${lifted}`);
  return {
    open: [`New connections and requests to ${name} will be stopped ${until("reset")}, wherever that is enforced.`, `Force ${name} open`],
    closed: [`Everything to ${name} will be let by ${until("reset")}, even if it is down.`, `Force ${name} closed`],
    reset: [`Any hold on ${name} will end, and its circuits will be closed and automatic.`, `Reset ${name}`],
    pause: [`This agent will stop nothing, for any upstream, ${until("resumed")}.`, "Pause everything"],
    resume: ["Open circuits will stop traffic again, wherever they are enabled.", "Resume enforcing"],
  }[action];
}

/**
 * @extends {Component<{request: Request, token: string, keepsHolds: boolean, onWrongToken: () => void, onClose: (done?: Done) => void},
 *   {action?: Action, lasts?: string, reason?: string, error?: string, isBusy?: boolean}>}
 */
export class ControlDialog extends Component {
  /** @type {{current: HTMLDialogElement | null}} */
  dialog = { current: null };
  /** @type {Done | undefined} */
  done;

  componentDidMount() {
    this.dialog.current?.showModal();
  }

  /** `lasts` is null for no end, and NaN if what was typed is no duration. */
  get terms() {
    const action = this.state.action ?? this.props.request.action;
    const isHold = action === "open" || action === "closed" || action === "pause";
    return { action, isHold, lasts: isHold && this.state.lasts?.trim() ? parseDuration(this.state.lasts) : null };
  }

  /** @param {Event} event */
  async submit(event) {
    event.preventDefault();
    const { action, lasts } = this.terms;
    if (!action || this.state.isBusy) return;
    if (Number.isNaN(lasts)) return this.setState({ error: "That is no duration. Write one such as 90s, 10m or 1h 30m, or leave it empty." });
    const { request: { target }, token } = this.props;
    const hold = { for_ms: lasts, reason: this.state.reason };
    const force = { path: "force", body: { target, state: action, ...hold } };
    const { path, body } = { open: force, closed: force, reset: { path: action, body: { target } }, pause: { path: action, body: hold }, resume: { path: action, body: {} } }[action];
    this.setState({ isBusy: true, error: "" });
    try {
      this.done = await command(path, token, body);
      this.dialog.current?.close();
    } catch (error) {
      if (isWrongToken(error)) this.props.onWrongToken();
      this.setState({ isBusy: false, error: isWrongToken(error) ? "Nothing was changed: the agent no longer takes this token. Cancel, and enter the new one." : explain(error) });
    }
  }

  /** @param {"lasts" | "reason"} name @param {string} label @param {string} placeholder */
  field(name, label, placeholder) {
    const onInput = (/** @type {{currentTarget: HTMLInputElement}} */ event) => this.setState({ [name]: event.currentTarget.value });
    return h("label", { class: "field" }, label, h("input", { placeholder, maxLength: 500, value: this.state[name] ?? "", onInput }));
  }

  render() {
    const { request: { target, name = "this agent" }, keepsHolds, onClose } = this.props;
    const { action, isHold, lasts } = this.terms;
    const [effect, confirm] = action ? consequence(action, name, lasts) : ["Choose what to do.", "Confirm"];
    const choices = /** @type {const} */ (["open", "closed", "reset"]).map((it) =>
      h("label", null, h("input", { type: "radio", name: "action", checked: it === action, onChange: () => this.setState({ action: it }) }), CHOICES[it]));
    const form = h("form", { onSubmit: this.submit.bind(this) },
      h("h2", { id: "dialog-title" }, `Control ${name}`),
      target && h("fieldset", null, h("legend", null, "What to do"), choices),
      isHold && this.field("lasts", "For how long", "10m, or empty for no end"),
      isHold && this.field("reason", "Reason", "For whoever finds it later"),
      h("p", { id: "effect", "aria-live": "polite" }, Number.isNaN(lasts) ? "Nothing will be changed until the duration is one such as 10m." : join([effect, isHold && !keepsHolds && "A restart of the agent ends this, since admin.state_file is not set."], " ")),
      h("p", { class: "error", role: "alert" }, this.state.error),
      h("div", { class: "buttons" },
        // The focus starts here, so a second Enter confirms nothing.
        h("button", { type: "button", autofocus: true, onClick: () => this.dialog.current?.close() }, "Cancel"),
        h("button", { class: "confirm", disabled: !action }, confirm)));
    return h("dialog", { ref: this.dialog, "aria-labelledby": "dialog-title", "aria-describedby": "effect", onClose: () => onClose(this.done) }, form);
  }
}
