//! This module builds a [`Config`] from the raw file, the environment and the flags. The defaults
//! of every table but the policy's and the upstreams' are here.

use std::{
    collections::HashMap,
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use breaker_core::{HostPattern, NamePattern, NeverRefuse, Range};

use super::{
    Admin, CgroupChoice, Config, ConfigError, DEFAULT_SOCKET, Kernel, Kubernetes, Limits, Mode,
    Source, Token,
    document::{Document, Problem},
    lint,
    policy::Layered,
    raw::{self, get, list},
    upstreams, webhook,
};

const DEFAULT_ADMIN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9464);

pub fn resolve(source: &Source, text: &str) -> Result<Config, ConfigError> {
    let document = Document::new(source.path.as_deref(), text);
    let mut warnings = Vec::new();
    let built = document.parse(&mut warnings).and_then(|file| build(source, &file, &mut warnings));
    let mut config = built.map_err(|problem| document.error(problem))?;
    let hidden = warnings.len().saturating_sub(lint::MAX_WARNINGS);
    // Those about other programs' tables come first and matter least.
    config.warnings = document.describe(&warnings[hidden..]);
    config.warnings.extend((hidden > 0).then(|| format!("and {hidden} more warnings")));
    Ok(config)
}

fn build(
    source: &Source,
    file: &raw::File,
    warnings: &mut Vec<Problem>,
) -> Result<Config, Problem> {
    let global = Layered::global(source, &file.circuit_breaker, warnings)?;
    let upstreams = upstreams::resolve(source, file, &global, warnings)?;
    let in_environment = source.environment.setting(&["BREAKER_OBSERVE_ONLY"])?;
    let config = Config {
        defaults: global.clone().finish(),
        layers: global,
        // Whoever has switched it on in one place is not overruled from the other.
        observe_only: in_environment.is_some_and(|(_, on)| on)
            || get(&file.circuit_breaker.observe_only) == Some(true),
        kernel: kernel(source, &file.kernel, upstreams.is_empty(), warnings),
        kubernetes: kubernetes(&file.kubernetes),
        admin: admin(source, &file.admin, warnings)?,
        limits: limits(&file.limits),
        upstreams,
        warnings: Vec::new(),
        is_blank: file.is_blank,
        is_for_job: source.mode == Mode::Exec,
    };
    check_ports(file, config.admin.listen)?;
    warnings.extend(lint::whole(&config, file));
    warnings.extend(lint::switch(&config, &source.environment));
    Ok(config)
}

fn kernel(
    source: &Source,
    table: &raw::Kernel,
    nothing_listed: bool,
    warnings: &mut Vec<Problem>,
) -> Kernel {
    if let (Some(place), Some(flag)) = (&table.cgroup, &source.cgroup)
        && place.get_ref().0 != *flag
    {
        warnings.push(Problem::at(
            place,
            "has no effect, since --cgroup or BREAKER_CGROUP overrides it",
        ));
    }
    let environment = &source.environment;
    let api_server = environment.get("KUBERNETES_SERVICE_HOST").map(|host| {
        let port = environment.get("KUBERNETES_SERVICE_PORT").and_then(|port| port.parse().ok());
        match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) => HostPattern::Range(Range { network: ip.to_canonical().into(), port }),
            Err(_) => HostPattern::Name(NamePattern { name: host.to_lowercase(), port }),
        }
    });
    let (listed, mut never_refuse) = (list(&table.never_refuse), NeverRefuse::default());
    for exemption in listed.iter().flatten().chain(&source.never_refuse).chain(&api_server) {
        match exemption.clone() {
            HostPattern::Range(range) => never_refuse.ranges.push(range),
            HostPattern::Name(pattern) => never_refuse.names.push(pattern),
        }
    }
    let mut xdp = list(&table.xdp).unwrap_or_default();
    xdp.sort();
    xdp.dedup();
    let (cgroup, is_job) =
        (source.cgroup.clone().or(get(&table.cgroup)), source.mode == Mode::Exec);
    // With nothing listed and nothing discovered, hooks would guard nothing at all.
    let must_discover = nothing_listed && (is_job || cgroup != Some(CgroupChoice::Off));
    // Such an exemption matches only learnt names, and without them it would protect nothing.
    let has_wildcard = never_refuse.names.iter().any(|pattern| pattern.name.starts_with('*'));
    Kernel {
        cgroup,
        discover: get(&table.discover).unwrap_or(must_discover),
        names: get(&table.names).unwrap_or(is_job || has_wildcard),
        steer_within_names: is_job,
        never_refuse,
        max_waits: source
            .max_waits
            .iter()
            .filter_map(|flag| Some((flag.host.clone()?, flag.limit)))
            .collect(),
        xdp,
    }
}

fn kubernetes(table: &raw::Kubernetes) -> Kubernetes {
    let names =
        |key| Some(list::<String>(key)?.iter().map(|name| name.to_lowercase()).collect::<Vec<_>>());
    let namespaces = names(&table.namespaces).unwrap_or_default();
    // Whoever names kube-system means it.
    let usual = namespaces.is_empty().then(|| "kube-system".to_owned());
    Kubernetes {
        exclude_namespaces: names(&table.exclude_namespaces).unwrap_or(usual.into_iter().collect()),
        namespaces,
        selector: get(&table.selector).unwrap_or_default(),
        quorum: get(&table.quorum).map_or(2, |count| count.0 as usize),
        services: get(&table.services).unwrap_or(false),
        modes: get(&table.modes).unwrap_or(false),
        events: get(&table.events).unwrap_or(false),
        holds: get(&table.holds).and_then(|name| name.0).map(|name| name.to_lowercase()),
    }
}

fn admin(
    source: &Source,
    table: &raw::Admin,
    warnings: &mut Vec<Problem>,
) -> Result<Admin, Problem> {
    // Several `exec` may run at once, so they open only what they are told to.
    let defaults = source.mode != Mode::Exec;
    let in_file = get(&table.socket).map(|socket| socket.0.map(|path| source.beside_file(&path)));
    if let Some(place) = table
        .socket
        .as_ref()
        .filter(|_| source.socket.is_some() && in_file.as_ref() != Some(&source.socket))
    {
        warnings.push(Problem::at(
            place,
            "has no effect, since --socket or BREAKER_SOCKET overrides it",
        ));
    }
    let socket =
        source.socket.clone().or(in_file.unwrap_or(defaults.then(|| DEFAULT_SOCKET.into())));
    // Whoever may make the socket may write beside it, and a pause must outlast a crash.
    let beside_socket = socket.as_ref().map(|socket| socket.with_extension("state.json"));
    Ok(Admin {
        listen: get(&table.listen).map_or(defaults.then_some(DEFAULT_ADMIN), |listen| listen.0),
        socket,
        socket_is_optional: !defaults && source.socket_is_inherited,
        token: token(source, table, warnings)?,
        // A job must not take up the holds of the agent whose config it borrows.
        state_file: get(&table.state_file)
            .map_or(beside_socket, |file| file.0.map(|path| source.beside_file(&path)))
            .filter(|_| defaults),
        webhook: table
            .webhook
            .as_ref()
            .map(|url| webhook::resolve(url, &source.environment))
            .transpose()?,
        allowed_hosts: list(&table.allowed_hosts).unwrap_or_default(),
        nora_metrics: get(&table.nora_metrics).unwrap_or(false),
    })
}

fn token(
    source: &Source,
    table: &raw::Admin,
    warnings: &mut Vec<Problem>,
) -> Result<Option<Token>, Problem> {
    let Some(place) = &table.token_file else { return Ok(None) };
    let path = source.beside_file(&place.get_ref().0);
    let problem = |why: String| Problem::at(place, format!("{}: {why}", path.display()));
    match std::fs::read_to_string(&path) {
        Ok(text) => {
            let token = text.trim_start_matches('\u{feff}').trim();
            if token.is_empty() || !token.chars().all(|c| c.is_ascii_graphic()) {
                return Err(problem(
                    "the file must hold one word of ASCII; try `openssl rand -hex 24`".into(),
                ));
            }
            Ok(Some(Token(token.into())))
        }
        Err(error) if error.kind() == ErrorKind::PermissionDenied && source.mode == Mode::Check => {
            warnings.push(problem("not checked, since this user may not read it".into()));
            Ok(None)
        }
        Err(error) => Err(problem(format!("{error}; create it, or remove token_file"))),
    }
}

fn limits(table: &raw::Limits) -> Limits {
    let seconds = |key: &raw::Key<super::Seconds>, usual| {
        get(key).map_or(Duration::from_secs(usual), |value| value.0)
    };
    Limits {
        max_header_bytes: get(&table.max_header_bytes).map_or(65_536, |count| count.0 as usize),
        header_timeout: seconds(&table.header_timeout, 10),
        idle_timeout: seconds(&table.idle_timeout, 75),
        stall_timeout: seconds(&table.stall_timeout, 60),
        max_connections: get(&table.max_connections).map_or(16_384, |count| count.0 as usize),
        // Kubernetes waits 30 s before it kills.
        drain_timeout: get(&table.drain_timeout).map_or(Duration::from_secs(25), |value| value.0),
    }
}

fn check_ports(file: &raw::File, admin: Option<SocketAddr>) -> Result<(), Problem> {
    let mut taken = HashMap::<u16, Vec<(IpAddr, String)>>::new();
    if let Some(admin) = admin {
        taken.insert(admin.port(), vec![(admin.ip(), "the admin port".into())]);
    }
    let mut ports: Vec<_> = file
        .upstreams
        .iter()
        .filter_map(|(name, table)| Some((name, table.listen.as_ref()?)))
        .collect();
    ports.sort_by_key(|(_, place)| place.span().start);
    for (name, place) in ports {
        let listen = place.get_ref().0;
        if listen.port() == 0 {
            continue;
        }
        let others = taken.entry(listen.port()).or_default();
        let clashes =
            |ip: &IpAddr| *ip == listen.ip() || ip.is_unspecified() || listen.ip().is_unspecified();
        if let Some((_, other)) = others.iter().find(|(ip, _)| clashes(ip)) {
            return Err(Problem::at(
                place,
                format!("port {} is taken by {other}; give each its own", listen.port()),
            ));
        }
        others.push((listen.ip(), format!("upstream {}", name.get_ref())));
    }
    Ok(())
}
