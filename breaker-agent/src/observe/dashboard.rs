//! The dashboard's files, which are embedded in the binary.

macro_rules! embedded {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../dashboard/", $name)))),*] };
}

const FILES: &[(&str, &str)] = &embedded![
    "index.html",
    "dashboard.css",
    "dashboard.js",
    "aim.js",
    "api.js",
    "charts.js",
    "circuit.js",
    "controls.js",
    "overview.js",
    "parts.js",
    "rows.js",
    "words.js",
    "vendor/preact.mjs"
];

/// The media type and the text of the file at this path.
pub fn file(path: &str) -> Option<(&'static str, &'static str)> {
    let wanted = if path == "/" { "index.html" } else { path.strip_prefix('/')? };
    let (name, text) = FILES.iter().find(|(name, _)| *name == wanted)?;
    let media_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        _ => "text/javascript; charset=utf-8",
    };
    Some((media_type, text))
}
