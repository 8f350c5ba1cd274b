//! `force`, `reset`, `pause`, `resume` and `reload`

use anyhow::Result;

use super::{
    args::{Control, Global, Output},
    client::Client,
    text,
};
use crate::api;

pub fn control(global: &Global, command: Control) -> Result<()> {
    let (agent, output) = (Client::new(global)?, command.output());
    let done = match command {
        Control::Force { state, target, terms, .. } => {
            let for_ms = terms.millis();
            agent.post("/api/force", &api::Force { target, state, for_ms, reason: terms.reason })
        }
        Control::Reset { target, .. } => agent.post("/api/reset", &api::Target { target }),
        Control::Pause { terms, .. } => {
            agent.post("/api/pause", &api::Pause { for_ms: terms.millis(), reason: terms.reason })
        }
        Control::Resume(_) => agent.post("/api/resume", &api::Nothing {}),
    };
    text::print_done(&done?, output.json)
}

pub fn reload(global: &Global, output: Output) -> Result<()> {
    text::print_done(&Client::new(global)?.post("/api/reload", &api::Nothing {})?, output.json)
}
