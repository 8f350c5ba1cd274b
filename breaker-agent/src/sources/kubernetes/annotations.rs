//! The `breaker-agent/` annotations of an object. Tenants write them, so none is trusted.

use kube::api::ObjectMeta;

use crate::event::KubeEvent;

const PREFIX: &str = "breaker-agent/";
/// A value is cut to so many characters, which is more than any right one has.
const MAX_CHARS: usize = 100;
/// An object's annotations beyond so many are not looked at.
const MAX_ANNOTATIONS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Annotations {
    /// Each key in lower case, without the prefix.
    all: Vec<(String, String)>,
    kind: &'static str,
    /// `namespace/name`
    object: String,
    uid: String,
}

impl Annotations {
    pub fn of(kind: &'static str, object: &ObjectMeta) -> Self {
        let own = object.annotations.iter().flatten().filter_map(|(key, value)| {
            let key = key.to_lowercase().strip_prefix(PREFIX)?.to_owned();
            Some((key, value.trim().chars().take(MAX_CHARS).collect()))
        });
        let all: Vec<_> = own.take(MAX_ANNOTATIONS).collect();
        if all.is_empty() {
            return Self::default();
        }
        let name = object.name.as_deref().unwrap_or_default();
        // The Event on a namespace goes into that namespace, where its team looks.
        let namespace = object.namespace.as_deref().unwrap_or(name);
        let uid = object.uid.clone().unwrap_or_default();
        Self { all, kind, object: format!("{namespace}/{name}"), uid }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> + Clone {
        self.all.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find(|it| it.0 == key).map(|it| it.1)
    }

    /// `None` if the key is missing, or has a bad value. A notice about that goes into `wrong`.
    pub fn parse<T>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, String>,
        wrong: &mut Vec<KubeEvent>,
    ) -> Option<T> {
        parse(self.get(key)?).map_err(|why| wrong.push(self.ignored(key, &why))).ok()
    }

    pub fn ignored(&self, key: &str, why: &str) -> KubeEvent {
        let value = self.get(key).unwrap_or_default();
        let message = format!("The annotation {PREFIX}{key}: {value:?} is ignored: {why}");
        self.kube_event("InvalidAnnotation", key, message)
    }

    pub fn kube_event(&self, reason: &'static str, about: &str, message: String) -> KubeEvent {
        let (object, uid) = (self.object.clone(), self.uid.clone());
        KubeEvent { kind: self.kind, object, uid, reason, about: about.into(), message }
    }
}
