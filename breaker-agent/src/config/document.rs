//! The TOML document: evens out how keys are typed, and says where in the file a problem is.
//!
//! Messages never quote the file's lines, which may hold credentials.

use std::{borrow::Cow, ops::Range, path::Path};

use serde::Deserialize;
use toml::{
    Spanned,
    de::{DeTable, DeValue, Deserializer},
};

use super::{ConfigError, nearest, raw, redact};

/// Tables whose keys are the user's own words, and keep their letter case.
const NAMED: [&str; 3] = ["upstreams", "overrides", "headers"];

const YAML: &str = "this looks like YAML, and the config is TOML; \
    for a config of HARP's, docs/migrating.md#harp gives each key's counterpart";

/// Something wrong, or doubtful, at a place in the file.
#[derive(Clone, Debug)]
pub struct Problem {
    pub span: Option<Range<usize>>,
    pub message: String,
}

impl Problem {
    pub fn at<T>(place: &Spanned<T>, message: impl Into<String>) -> Self {
        Self { span: Some(place.span()), message: message.into() }
    }

    pub fn anywhere(message: impl Into<String>) -> Self {
        Self { span: None, message: message.into() }
    }
}

pub struct Document<'a> {
    path: Option<&'a Path>,
    text: &'a str,
}

impl<'a> Document<'a> {
    pub fn new(path: Option<&'a Path>, text: &'a str) -> Self {
        Self { path, text }
    }

    pub fn parse(&self, warnings: &mut Vec<Problem>) -> Result<raw::File, Problem> {
        let mut root = DeTable::parse(self.text).map_err(|error| self.syntax_problem(&error))?;
        normalise(root.get_mut(), false)?;
        for (key, value) in root.get_ref() {
            check_top_level(key, value.get_ref(), warnings)?;
        }
        let mut ours =
            root.get_ref().iter().filter(|(key, _)| raw::TABLES.contains(&key.get_ref().as_ref()));
        let is_blank = !ours.any(|(name, table)| sets_something(name.get_ref(), table.get_ref()));
        let file = raw::File::deserialize(Deserializer::from(root))
            .map_err(|error| Problem { span: error.span(), message: reword(error.message()) })?;
        Ok(raw::File { is_blank, ..file })
    }

    /// Says whether a file that is not TOML is YAML, by its name or its first line of content.
    fn is_yaml(&self) -> bool {
        let ending = self.path.and_then(Path::extension).unwrap_or_default();
        let mut lines = self.text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let first = lines.find(|line| !line.is_empty() && !line.starts_with('#'));
        let word = first.and_then(|line| line.split_whitespace().next()).unwrap_or_default();
        ["yaml", "yml"].iter().any(|yaml| ending.eq_ignore_ascii_case(yaml))
            || ["---", "%YAML"].contains(&word)
            || word.ends_with(':')
    }

    fn syntax_problem(&self, error: &toml::de::Error) -> Problem {
        let line =
            error.span().and_then(|span| self.text.lines().nth(self.line_of(span.start) - 1));
        let stray =
            line.and_then(|line| line.chars().find(|c| "“”‘’\u{a0}\u{200b}\0".contains(*c)));
        let hint = match stray {
            Some('\0') => "; the file looks like UTF-16, so save it as UTF-8".into(),
            Some(c) => format!("; the line holds {c:?}, so retype it with plain quotes and spaces"),
            None if line.is_some_and(|line| line.trim_start().starts_with("```")) => {
                "; the line is a Markdown code fence, so delete it".into()
            }
            None if self.is_yaml() => {
                return Problem { span: error.span(), message: YAML.into() };
            }
            None => String::new(),
        };
        Problem {
            span: error.span(),
            message: format!("not valid TOML: {}{hint}", error.message()),
        }
    }

    fn line_of(&self, offset: usize) -> usize {
        self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
    }

    /// Each as `file:line: key: message`.
    pub fn describe(&self, problems: &[Problem]) -> Vec<String> {
        if problems.is_empty() {
            return Vec::new();
        }
        let (root, _) = DeTable::parse_recoverable(self.text);
        let describe = |Problem { span, message }: &Problem| match (self.path, span) {
            (Some(path), Some(span)) => {
                let key = key_at(root.get_ref(), span.start)
                    .map_or(String::new(), |key| format!(" {key}:"));
                format!("{}:{}:{key} {message}", path.display(), self.line_of(span.start))
            }
            _ => message.clone(),
        };
        problems.iter().map(describe).collect()
    }

    pub fn error(&self, problem: Problem) -> ConfigError {
        ConfigError(self.describe(&[problem]).concat())
    }
}

fn normalise(table: &mut DeTable<'_>, named: bool) -> Result<(), Problem> {
    let mut respelt = Vec::new();
    for (key, value) in table.iter_mut() {
        let word = key.get_ref().trim();
        let is_cased = !named && word.chars().any(char::is_uppercase);
        let word = if is_cased { Cow::from(word.to_lowercase()) } else { word.into() };
        if let DeValue::Table(inner) = value.get_mut() {
            normalise(inner, !named && NAMED.contains(&&*word))?;
        }
        if word != *key.get_ref() {
            respelt.push((key.clone(), word.into_owned()));
        }
    }
    for (key, word) in respelt {
        let value = table.remove(&key).expect("the key is from this table");
        if table.insert(Spanned::new(key.span(), word.into()), value).is_some() {
            return Err(Problem::at(
                &key,
                "this key is set twice, in different spellings; keep one",
            ));
        }
    }
    Ok(())
}

/// A table's heading alone sets nothing, except where it names an upstream.
fn sets_something(name: &str, value: &DeValue<'_>) -> bool {
    value.as_table().is_none_or(|table| {
        table.iter().any(|(key, value)| {
            NAMED.contains(&name) || sets_something(key.get_ref(), value.get_ref())
        })
    })
}

/// Other programs' tables may share the file, but a slip of the pen must not switch ours off.
fn check_top_level(
    key: &Spanned<impl AsRef<str>>,
    value: &DeValue<'_>,
    warnings: &mut Vec<Problem>,
) -> Result<(), Problem> {
    let name = key.get_ref().as_ref();
    if raw::TABLES.contains(&name) {
        return Ok(());
    }
    if let Some(table) =
        raw::TABLES.iter().find(|table| strsim::damerau_levenshtein(name, table) <= 2)
    {
        return Err(Problem::at(key, format!("unknown table; did you mean [{table}]?")));
    }
    let is_table = |value: &DeValue<'_>| value.is_table();
    if !is_table(value)
        && !value.as_array().is_some_and(|items| items.iter().all(|item| is_table(item.get_ref())))
    {
        return Err(Problem::at(
            key,
            "this key is outside any table; put it under one, such as [circuit_breaker]",
        ));
    }
    warnings.push(Problem::at(key, "this table is not one of ours, and is ignored"));
    Ok(())
}

/// Puts serde's messages into the config's terms, and takes out the strings that they quote.
fn reword(message: &str) -> String {
    if let Some(rest) = message.strip_prefix("unknown field `") {
        let mut words = rest.split('`').step_by(2);
        let unknown = words.next().unwrap_or_default();
        let known: Vec<_> = words.filter(|word| !word.is_empty()).collect();
        return match nearest(unknown, known.iter().copied()) {
            _ if unknown == "http2" && known.contains(&"protocol") => {
                "unknown key; to speak HTTP/2, write protocol = \"http2\"".into()
            }
            Some(key) => format!("unknown key; did you mean {key}?"),
            None => format!("unknown key; the keys here are {}", known.join(", ")),
        };
    }
    if message.starts_with("invalid type")
        && let Some((_, expected)) = message.rsplit_once(", expected ")
    {
        let expected = match expected {
            "a sequence" => "a list in square brackets",
            "a map" => "a table",
            "a string" => "text in quotes",
            other => other,
        };
        return format!("wrong kind of value; use {expected}");
    }
    message.replace(
        "duplicate field `reset_timeout`",
        "reset_timeout and check_after are one setting; keep one",
    )
}

/// The dotted path of the innermost key whose name or value lies at `offset`.
fn key_at(table: &DeTable<'_>, offset: usize) -> Option<String> {
    table.iter().find_map(|(key, value)| {
        let inner = value.get_ref().as_table().and_then(|table| key_at(table, offset));
        if inner.is_none() && !key.span().contains(&offset) && !value.span().contains(&offset) {
            return None;
        }
        let name = redact(key.get_ref());
        let bare = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-');
        let name = if bare { name } else { format!("{name:?}") };
        Some(inner.map_or(name.clone(), |inner| format!("{name}.{inner}")))
    })
}

/// One text value, from as much of `text` as parses.
pub fn salvage(text: &str, table: &str, key: &str) -> Option<String> {
    let (mut root, _) = DeTable::parse_recoverable(text);
    normalise(root.get_mut(), false).ok()?;
    Some(root.get_ref().get(table)?.get_ref().get(key)?.get_ref().as_str()?.into())
}
