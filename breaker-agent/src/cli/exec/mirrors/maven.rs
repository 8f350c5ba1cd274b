//! Gives Maven a mirror of its central repository.
//!
//! Maven takes a mirror only from a settings file. So the job gets a copy of the installation's
//! `conf` folder, with the mirror added to the global settings. The user's own settings still come first.

use std::{fs, io, os::unix::fs::symlink};

use super::{
    Mirror,
    variables::{Variables, installation_of},
};
use crate::config::Environment;

/// The local repository notes where each file came from. With one id for all mirrors, a change of
/// mirror downloads nothing again.
const ID: &str = "<id>breaker-agent-mirror</id>";
const SETTINGS: &str = "settings.xml";

/// Writes the folder, and names it in `MAVEN_OPTS`.
pub fn set_up(
    variables: &mut Variables,
    mirror: &Mirror,
    environment: &Environment,
) -> io::Result<()> {
    let copy = variables.path("maven")?;
    fs::create_dir(&copy)?;
    // A project's wrapper brings its own Maven, which may be the only one.
    let original = installation_of("mvn", environment).map(|home| home.join("conf"));
    let mut xml = String::from("<settings></settings>");
    for entry in original.iter().flat_map(fs::read_dir).flatten().flatten() {
        if entry.file_name() == SETTINGS {
            xml = without_comments(&fs::read_to_string(entry.path())?);
        } else {
            symlink(entry.path(), copy.join(entry.file_name()))?;
        }
    }
    // Maven does not start without this folder.
    fs::create_dir_all(copy.join("logging"))?;

    let url = element("url", &mirror.plain_url());
    add(&mut xml, "mirror", &format!("{ID}<mirrorOf>central</mirrorOf>{url}"))?;
    if let Some((user, password)) = mirror.credentials() {
        let login = element("username", &user) + &element("password", &password);
        add(&mut xml, "server", &format!("{ID}{login}"))?;
    }
    fs::write(copy.join(SETTINGS), xml)?;
    let options = environment.get("MAVEN_OPTS").unwrap_or_default();
    variables.set("MAVEN_OPTS", format!("{options} -Dmaven.conf={}", copy.display()).trim());
    Ok(())
}

/// Puts an element of this `kind` first in the list of its kind.
fn add(xml: &mut String, kind: &str, content: &str) -> io::Result<()> {
    let (open, close) = (format!("<{kind}s>"), format!("</{kind}s>"));
    *xml = xml.replace(&format!("<{kind}s/>"), "").replace(&format!("<{kind}s />"), "");
    if !xml.contains(&open) {
        *xml = xml.replace("</settings>", &format!("{open}{close}</settings>"));
    }
    let place = xml.find(&open).ok_or(io::Error::other("its settings.xml has no </settings>"))?;
    xml.insert_str(place + open.len(), &format!("<{kind}>{content}</{kind}>"));
    Ok(())
}

fn element(name: &str, text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!("<{name}>{text}</{name}>")
}

/// The stock file has examples of every element in its comments.
fn without_comments(mut xml: &str) -> String {
    let mut kept = String::new();
    while let Some((before, comment)) = xml.split_once("<!--") {
        kept += before;
        xml = comment.split_once("-->").map_or("", |(_, after)| after);
    }
    kept + xml
}
