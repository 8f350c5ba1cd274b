//! This module reads environment variables. Some set global values, and any can be named as
//! `${NAME}` in the file. They may be secrets, so they are never printed.

use std::collections::HashMap;

use super::{document::Problem, values::FromText};

#[derive(Clone, Default)]
pub struct Environment(HashMap<String, String>);

impl std::fmt::Debug for Environment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Environment(..)")
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl Environment {
    pub fn of_process() -> Self {
        std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .collect()
    }

    /// An empty variable counts as unset, since Compose and Helm pass unset values that way.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    /// The first of `names` that is set, with its value.
    pub(super) fn setting<T: FromText>(
        &self,
        names: &[&'static str],
    ) -> Result<Option<(&'static str, T)>, Problem> {
        let Some((name, text)) = names.iter().find_map(|&name| Some((name, self.get(name)?)))
        else {
            return Ok(None);
        };
        let value = T::from_text(text)
            .map_err(|why| Problem::anywhere(format!("environment variable {name}: {why}")))?;
        Ok(Some((name, value)))
    }

    /// Replaces each `${NAME}` by its value, passed through `escape`.
    pub(super) fn expand(
        &self,
        mut template: &str,
        escape: fn(&str) -> String,
    ) -> Result<String, String> {
        let mut text = String::new();
        while let Some((before, rest)) = template.split_once("${") {
            let (name, after) = rest
                .split_once('}')
                .filter(|(name, _)| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
                .ok_or("write a variable as ${NAME}, with letters, digits and _ only")?;
            let value = self
                .get(name)
                .ok_or_else(|| format!("the environment variable {name} is not set; set it"))?;
            text += before;
            text += &escape(value);
            template = after;
        }
        Ok(text + template)
    }
}
