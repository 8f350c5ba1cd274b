//! No file panics the parser or draws a secret from it, and a BOM or CRLF changes no verdict.
#![no_main]

use breaker_agent::config::Source;

/// Too long for the fuzzer to type by chance.
const SECRET: &str = "q7w1e9r3t5y8u2i4";

libfuzzer_sys::fuzz_target!(|text: &str| {
    let environment = [("TOKEN".to_owned(), SECRET.to_owned())].into_iter().collect();
    let source = Source { environment, ..Source::default() };
    // These name files, which must not be the fuzzer's to choose.
    if text.to_lowercase().contains("_file") || text.contains(SECRET) {
        return;
    }
    let parsed = source.parse(text);
    let said = parsed.as_ref().map_or_else(ToString::to_string, |config| config.warnings.concat());
    // A variable in a host's name is no secret, so only passwords are looked for.
    if text.matches("${").count() == text.matches("://user:${TOKEN}@").count() {
        assert!(!said.contains(SECRET), "{said}");
    }
    if !text.contains(['\r', '\u{feff}']) {
        let as_windows_saves_it = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(source.parse(&as_windows_saves_it).is_ok(), parsed.is_ok());
    }
});
