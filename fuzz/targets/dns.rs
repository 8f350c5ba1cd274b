//! Whatever comes from port 53, a name that is taken from it is short and printable.
#![no_main]

use breaker_core::Event;

libfuzzer_sys::fuzz_target!(|message: &[u8]| {
    // Few random messages have a header that lets the parser go on, so the input also gets one.
    let with_header = [&[0, 1, 0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0], message].concat();
    for event in [message, &with_header].into_iter().filter_map(breaker_agent::parse_message) {
        let (Event::Named(name, _) | Event::Queried(name) | Event::LookupFailed(name)) = event
        else {
            panic!("{event:?} is not about a name");
        };
        assert!(name.len() <= 253 && name.bytes().all(|byte| byte.is_ascii_graphic()), "{name:?}");
    }
});
