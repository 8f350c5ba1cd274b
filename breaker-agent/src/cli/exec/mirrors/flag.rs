//! Parses `--mirror TOOL=URL,URL`. No complaint repeats a URL, since any part of one may be a secret.

use base64::{Engine, engine::general_purpose::STANDARD};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::config::{Environment, Location, Scheme};

const FORM: &str = "write it as pip=URL,URL";
/// All but the unreserved characters of RFC 3986.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// cargo marks an index that it reads by HTTP with this.
const SPARSE: &str = "sparse+";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tool {
    Pip,
    Uv,
    Npm,
    Pnpm,
    Yarn,
    Go,
    Conda,
    Maven,
    /// Any other, by the variable that takes its URL.
    Variable,
}

/// Each tool's name, and the variable that takes its URL.
const TOOLS: [(Tool, &str, Option<&str>); 8] = [
    (Tool::Pip, "pip", Some("PIP_INDEX_URL")),
    (Tool::Uv, "uv", Some("UV_DEFAULT_INDEX")),
    (Tool::Npm, "npm", Some("npm_config_registry")),
    (Tool::Pnpm, "pnpm", Some("pnpm_config_registry")),
    (Tool::Yarn, "yarn", Some("YARN_NPM_REGISTRY_SERVER")),
    (Tool::Go, "go", Some("GOPROXY")),
    (Tool::Conda, "conda", Some("CONDA_CHANNEL_ALIAS")),
    (Tool::Maven, "maven", None),
];

/// One tool's mirrors, of which there is at least one, in the order of preference.
pub struct MirrorList {
    pub name: String,
    pub(super) tool: Tool,
    pub(super) variable: Option<String>,
    pub mirrors: Vec<Mirror>,
}

pub struct Mirror {
    pub location: Location,
    /// As the tool gets it, with any credentials.
    pub(super) url: String,
}

/// Parses every use of the flag. `${NAME}` in a URL stands for that variable of `environment`.
pub fn parse(flags: &[String], environment: &Environment) -> Result<Vec<MirrorList>, String> {
    let mut lists = Vec::<MirrorList>::new();
    for flag in flags {
        let list = parse_list(flag, environment)?;
        if lists.iter().any(|earlier| earlier.name == list.name) {
            return Err(format!("{} is given twice; list its mirrors with commas", list.name));
        }
        lists.push(list);
    }
    Ok(lists)
}

fn parse_list(flag: &str, environment: &Environment) -> Result<MirrorList, String> {
    let (name, urls) = flag.split_once('=').ok_or(format!("the tool is missing; {FORM}"))?;
    let (tool, name, variable) = tool_called(name.trim())?;
    let mut mirrors = Vec::<Mirror>::new();
    for url in urls.split(',').map(str::trim).filter(|url| !url.is_empty()) {
        let place = format!("URL {} of {name}", mirrors.len() + 1);
        let mirror = Mirror::parse(url, environment).map_err(|why| format!("{place}: {why}"))?;
        if mirrors.iter().any(|earlier| earlier.location == mirror.location) {
            return Err(format!("{place} is listed twice; keep one"));
        }
        mirrors.push(mirror);
    }
    if mirrors.is_empty() {
        return Err(format!("there is no URL for {name}; {FORM}"));
    }
    Ok(MirrorList { name: name.into(), tool, variable: variable.map(String::from), mirrors })
}

fn tool_called(name: &str) -> Result<(Tool, &str, Option<&str>), String> {
    let is = |word: &str| word.eq_ignore_ascii_case(name);
    let is_variable = name.starts_with(|c: char| c.is_ascii_uppercase())
        && name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
    match TOOLS.into_iter().find(|(_, tool, variable)| is(tool) || variable.is_some_and(is)) {
        Some(known) => Ok(known),
        None if is("cargo") => Err("cargo has no variable that replaces its default registry; put `replace-with = \"mirror\"` under [source.crates-io] in .cargo/config.toml, and give CARGO_REGISTRIES_MIRROR_INDEX=sparse+URL,sparse+URL".into()),
        None if is("gradle") => Err("Gradle has no variable for a mirror; take the repository's URL from one in the build's settings, and give that variable's name".into()),
        None if is_variable => Ok((Tool::Variable, name, Some(name))),
        None => Err(format!(
            "the tool is {}, or the variable that takes its URL, such as RUSTUP_DIST_SERVER",
            TOOLS.map(|(_, tool, _)| tool).join(", ")
        )),
    }
}

impl Mirror {
    fn parse(text: &str, environment: &Environment) -> Result<Self, String> {
        const NO_URL: &str = "a mirror is an http or https URL";
        let (prefix, url) = text.strip_prefix(SPARSE).map_or(("", text), |url| (SPARSE, url));
        if !url.contains("://") && !url.contains("${") {
            return Err(NO_URL.into());
        }
        // The parser's complaint begins with the URL, in quotes.
        let location = Location::parse(url, environment)
            .map_err(|why| why.rsplit("\": ").next().unwrap_or(NO_URL).to_owned())?;
        if location.scheme == Scheme::Tcp {
            return Err(NO_URL.into());
        }
        let mut mirror = Self { location, url: text.into() };
        if url.contains("${") {
            let slash = if url.ends_with('/') { "/" } else { "" };
            mirror.url = format!("{prefix}{}{slash}", mirror.url_with(&mirror.userinfo()));
        }
        Ok(mirror)
    }

    /// Its scheme, host and port, which is all that a job may print or store.
    pub fn origin(&self) -> String {
        format!("{}://{}", self.scheme(), self.location.authority)
    }

    /// Its URL, with no credentials and no slash at the end.
    pub(super) fn plain_url(&self) -> String {
        self.url_with("")
    }

    /// `user:password` in Base64.
    pub(super) fn encoded_credentials(&self) -> Option<&str> {
        self.location.authorization.as_ref()?.to_str().ok()?.strip_prefix("Basic ")
    }

    /// The user and the password, decoded.
    pub(super) fn credentials(&self) -> Option<(String, String)> {
        let pair = STANDARD.decode(self.encoded_credentials()?).ok()?;
        let pair = String::from_utf8_lossy(&pair);
        pair.split_once(':').map(|(user, password)| (user.into(), password.into()))
    }

    fn userinfo(&self) -> String {
        let encode = |text: &str| utf8_percent_encode(text, RESERVED).to_string();
        match self.credentials() {
            None => String::new(),
            Some((token, password)) if password.is_empty() => encode(&token) + "@",
            Some((user, password)) => format!("{}:{}@", encode(&user), encode(&password)),
        }
    }

    fn url_with(&self, userinfo: &str) -> String {
        let Location { authority, base, .. } = &self.location;
        format!("{}://{userinfo}{authority}{base}", self.scheme())
    }

    fn scheme(&self) -> &str {
        if self.location.scheme == Scheme::Https { "https" } else { "http" }
    }
}
