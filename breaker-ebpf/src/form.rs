//! Each cgroup hook is built in four forms, of which the agent loads the one that its kernel and its
//! privileges allow.
//!
//! A constant that is set at load time would not do. Without `CAP_PERFMON` the verifier also follows
//! paths that only speculation takes, and before Linux 5.12 it rejects a compare-and-swap even in
//! dead code.

#[derive(Clone, Copy)]
pub struct Form {
    /// The loader has `CAP_PERFMON`. Without it, newer kernels reject asking for a process's name,
    /// 6.1 rejects aya-log's writes, and no kernel allows reading its own structures.
    pub perfmon: bool,
    /// It is for a kernel before 6.1. It refuses by a [rewrite](crate::rewrite), has no
    /// compare-and-swap, and cannot learn a socket's network namespace after `connect()`.
    pub legacy: bool,
}

/// Defines a program for each form: the full one, the plain one that does without `CAP_PERFMON`,
/// and the legacy twins of those.
macro_rules! in_every_form {
    (#[$kind:meta] [$full:ident, $plain:ident, $legacy:ident, $legacy_plain:ident] $($rest:tt)*) => {
        in_every_form!($kind, $full, true, false, $($rest)*);
        in_every_form!($kind, $plain, false, false, $($rest)*);
        in_every_form!($kind, $legacy, true, true, $($rest)*);
        in_every_form!($kind, $legacy_plain, false, true, $($rest)*);
    };
    ($kind:meta, $name:ident, $perfmon:expr, $legacy:expr,
     |$ctx:ident: $context:ty, $form:ident| -> $result:ty $body:block) => {
        #[$kind]
        pub fn $name($ctx: $context) -> $result {
            let $form = $crate::form::Form { perfmon: $perfmon, legacy: $legacy };
            $body
        }
    };
}
pub(crate) use in_every_form;
