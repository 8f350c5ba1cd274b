//! The configs, command lines and flags that the README and the manual show are ones that the program
//! takes. They are read from the pages themselves, so a new example is tested without being listed.

use std::{collections::BTreeMap, fs, os::unix::process::CommandExt, path::Path, process::Command};

const BINARY: &str = env!("CARGO_BIN_EXE_breaker-agent");

/// Each page's text, by its file's name.
fn pages() -> BTreeMap<String, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let docs = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    docs.chain([root.join("README.md")])
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .map(|path| {
            (path.file_name().unwrap().display().to_string(), fs::read_to_string(path).unwrap())
        })
        .collect()
}

/// The page's fenced blocks in one language.
fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced.filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// The page's code spans, outside its blocks.
fn spans(page: &str) -> impl Iterator<Item = &str> {
    page.split("```").step_by(2).flat_map(|prose| prose.split('`').skip(1).step_by(2))
}

/// An example shows only the keys that it is about, so this adds the endpoints that it leaves out.
fn complete(example: &str) -> String {
    let table: toml::Table = example.parse().unwrap();
    let keys = |table: Option<&toml::Value>| -> Vec<String> {
        table
            .and_then(toml::Value::as_table)
            .into_iter()
            .flat_map(|table| table.keys().cloned())
            .collect()
    };
    let (mut text, mut listed) = (example.to_owned(), keys(table.get("upstreams")));
    for name in listed.iter().filter(|name| table["upstreams"][name].get("endpoints").is_none()) {
        let header = format!("[upstreams.{name}]");
        let endpoints =
            format!("endpoints = ['https://{name}.example.com', 'https://b.example.com']");
        text = text.replace(&header, &format!("{header}\n{endpoints}\n"));
    }
    for target in keys(table.get("circuit_breaker").and_then(|policy| policy.get("overrides"))) {
        let name = target.split(':').next().unwrap().to_owned();
        if !listed.contains(&name) {
            text += &format!("[upstreams.{name}]\nendpoints = ['https://{name}.example.com']\n");
            listed.push(name);
        }
    }
    text
}

#[test]
fn every_config_in_the_manual_passes_check() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: String| fs::write(folder.path().join(name), text).unwrap();
    let identity = rcgen::generate_simple_self_signed(["agent.example.com".into()]).unwrap();
    write("ca.pem", identity.cert.pem());
    write("agent.pem", identity.cert.pem());
    write("agent.key", identity.signing_key.serialize_pem());
    let mut checked = 0;
    for (name, page) in pages() {
        for example in blocks(&page, "toml").filter(|block| !block.starts_with("# .cargo/")) {
            write("breaker.toml", complete(example));
            let variables = example.split("${").skip(1).filter_map(|rest| rest.split_once('}'));
            let value =
                |name: &str| if name.ends_with("URL") { "https://a.example.com" } else { "a" };
            let mut check = Command::new(BINARY);
            check.args(["check", "--config", "breaker.toml"]).current_dir(&folder).env_clear();
            let output =
                check.envs(variables.map(|(name, _)| (name, value(name)))).output().unwrap();
            let errors = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success(), "{name}:\n{example}\n{errors}");
            checked += 1;
        }
    }
    assert!(checked >= 10, "only {checked} configs were found");
}

/// The program and its own arguments, if this line of shell calls the agent or the plugin.
fn call(line: &str) -> Option<(&'static str, Vec<String>)> {
    let line = line.trim_start_matches([' ', '$']);
    let line = line.strip_prefix("sudo ").unwrap_or(line);
    let agent = line.strip_prefix("breaker-agent ").map(|rest| ("breaker-agent", rest));
    let (program, rest) =
        agent.or(line.strip_prefix("kubectl breaker ").map(|rest| ("kubectl-breaker", rest)))?;
    let mut is_quoted = false;
    let ends_word = |character| {
        is_quoted ^= matches!(character, '\'' | '"');
        character == ' ' && !is_quoted
    };
    let words = rest.split(ends_word).filter(|word| !word.is_empty());
    let own = words.take_while(|word| *word != "--" && !word.starts_with(['#', '&', '|', '>']));
    Some((program, own.map(|word| word.trim_matches(['\'', '"']).into()).collect()))
}

/// The parser reads the arguments in order, so one that it does not take fails before `--help`.
fn help(program: &str, arguments: &[String]) -> Result<String, String> {
    let output = Command::new(BINARY).arg0(program).args(arguments).arg("--help").output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[test]
fn every_command_line_in_the_manual_is_understood() {
    assert!(help("breaker-agent", &["pause".into(), "--until".into()]).is_err());
    let mut checked = 0;
    for (name, page) in pages() {
        let page = page.replace("\\\n", " ");
        let lines = blocks(&page, "sh").chain(blocks(&page, "console")).flat_map(str::lines);
        let spans = spans(&page).filter(|span| !span.contains("breaker-agent COMMAND"));
        for (program, arguments) in lines.chain(spans).filter_map(call) {
            assert_eq!(help(program, &arguments).err(), None, "{name}: {program} {arguments:?}");
            checked += 1;
        }
    }
    assert!(checked >= 20, "only {checked} command lines were found");
}

#[test]
fn every_flag_in_the_reference_belongs_to_the_commands_that_it_names() {
    let (page, mut checked) = (&pages()["cli.md"], 0);
    for row in page.lines().filter(|line| line.starts_with("| `--")) {
        let mut cells = row.split(" | ");
        let (flags, commands) = (cells.next().unwrap(), cells.next().unwrap());
        for command in spans(commands) {
            let help = help("breaker-agent", &[command.into()]).unwrap();
            for flag in spans(flags).filter_map(|usage| usage.split(' ').next()) {
                assert!(help.split([' ', ',', '\n']).any(|word| word == flag), "{command} {flag}");
                checked += 1;
            }
        }
    }
    assert!(checked >= 10, "only {checked} flags were found");
}
