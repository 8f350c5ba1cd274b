//! `exec --mirror TOOL=URL,URL`: an upstream on a free port, with no config file.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use super::{Endpoint, Environment, Location, Protocol, Scheme, Trust, Upstream, policy::Layered};

const FORM: &str = "write it as pip=https://a.example.com/simple,https://b.example.com/simple";

#[derive(Clone, Debug, PartialEq)]
pub enum Tool {
    Pip,
    Uv,
    Npm,
    Go,
    /// Any other, by the variable that takes its URL.
    Variable(String),
}

/// The flag as it was typed.
#[derive(Clone, Debug)]
pub struct Mirror {
    pub tool: Tool,
    urls: Vec<String>,
}

impl Tool {
    /// That of its upstream.
    pub fn name(&self) -> &str {
        match self {
            Self::Pip => "pip",
            Self::Uv => "uv",
            Self::Npm => "npm",
            Self::Go => "go",
            Self::Variable(name) => name,
        }
    }

    pub fn variable(&self) -> &str {
        match self {
            Self::Pip => "PIP_INDEX_URL",
            Self::Uv => "UV_DEFAULT_INDEX",
            Self::Npm => "npm_config_registry",
            Self::Go => "GOPROXY",
            Self::Variable(name) => name,
        }
    }
}

impl Mirror {
    pub fn from_text(text: &str) -> Result<Self, String> {
        let (name, urls) = text.split_once('=').ok_or(format!("the tool is missing; {FORM}"))?;
        let name = name.trim();
        let is_variable = name.starts_with(|c: char| c.is_ascii_uppercase())
            && name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
        let known = [Tool::Pip, Tool::Uv, Tool::Npm, Tool::Go];
        let is_meant = |tool: &Tool| {
            [tool.name(), tool.variable()].iter().any(|it| it.eq_ignore_ascii_case(name))
        };
        let tool = match known.into_iter().find(is_meant) {
            Some(tool) => tool,
            None if name.eq_ignore_ascii_case("cargo") => {
                return Err("cargo has no variable for a mirror; give it a proxy port in a config file, and name that in .cargo/config.toml".into());
            }
            None if is_variable => Tool::Variable(name.into()),
            None => {
                return Err("the tool is pip, uv, npm, go, or the variable that takes its URL, such as RUSTUP_DIST_SERVER".into());
            }
        };
        let urls = urls.split(',').map(str::trim).filter(|url| !url.is_empty());
        Ok(Self { tool, urls: urls.map(String::from).collect() })
    }

    /// The first URL is the endpoint, and the rest are the fallback.
    pub(super) fn upstream(
        &self,
        environment: &Environment,
        global: &Layered,
    ) -> Result<Upstream, String> {
        let policy = Arc::new(global.clone().finish());
        let mut endpoints = Vec::<Endpoint>::new();
        for url in &self.urls {
            let location = Location::parse(url, environment)?;
            if location.scheme == Scheme::Tcp {
                return Err(format!("{} is not an http or https URL; {FORM}", location.label));
            }
            if endpoints.iter().any(|it| it.location.label == location.label) {
                return Err(format!("{} is listed twice; keep one", location.label));
            }
            let fallback = !endpoints.is_empty();
            let (policy, origins) = (policy.clone(), global.origins);
            endpoints.push(Endpoint {
                location: location.into(),
                via: None,
                fallback,
                policy,
                origins,
            });
        }
        let first = endpoints.first().ok_or(format!("there is no URL; {FORM}"))?;
        // A Python index has relative links that lead out of its own path.
        let keeps_path = !matches!(self.tool, Tool::Npm | Tool::Go);
        Ok(Upstream {
            name: self.tool.name().into(),
            listen: Some(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))),
            mirror_of: Some(self.tool.clone()),
            mount: if keeps_path { first.location.base.clone() } else { String::new() },
            min_pool_size: 1,
            retries: endpoints.len(),
            endpoints,
            max_in_flight: None,
            retry_budget_percent: None,
            max_open_percent: None,
            slow_start: None,
            credentials_to_fallback: false,
            access_log: false,
            steer: false,
            trust: Trust::default(),
            protocol: Protocol::Auto,
            probe: None,
        })
    }
}
