//! `force`, `reset`, `pause`, `resume` and `reload`

use anyhow::Result;

use super::{
    args::{Control, Global},
    client::Client,
    text::{self, DIM, PLAIN},
};
use crate::api;

pub fn control(global: &Global, command: Control) -> Result<()> {
    let agent = Client::new(global)?;
    let (done, output) = match command {
        Control::Force { state, target, lasts, output } => {
            let for_ms = lasts.map(|lasts| lasts.as_millis() as u64);
            (agent.post("/api/force", &api::Force { target, state, for_ms })?, output)
        }
        Control::Reset { target, output } => {
            (agent.post("/api/reset", &api::Target { target })?, output)
        }
        Control::Pause(output) => (agent.post("/api/pause", &())?, output),
        Control::Resume(output) => (agent.post("/api/resume", &())?, output),
        Control::Reload(output) => (agent.post("/api/reload", &())?, output),
    };
    let notes = done.notes.iter().map(|note| text::paint(note, DIM) + "\n");
    let plain = text::paint(&done.message, PLAIN) + "\n" + &notes.collect::<String>();
    Ok(text::print(&if output.json { text::json_line(&done)? } else { plain })?)
}
