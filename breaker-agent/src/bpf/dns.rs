//! Reads the DNS messages that the hooks have copied. They are a stranger's bytes.

use breaker_core::Event;
use hickory_proto::op::{Message, MessageType, ResponseCode};

/// The longest name that DNS allows, as text. One that is longer once escaped is no host's.
const MAX_NAME_BYTES: usize = 253;

/// What the message says about the name that was asked for. An alias's own name is left out, since
/// the program's user would not know it.
///
/// The name is in lower case and printable ASCII, with any other byte escaped as in a zone file.
pub fn parse_message(message: &[u8]) -> Option<Event> {
    let message = Message::from_vec(message).ok()?;
    let mut name = message.queries.first()?.name().to_lowercase();
    name.set_fqdn(false);
    let name = name.to_ascii();
    let mut addresses = Vec::new();
    for ip in message.answers.iter().filter_map(|record| record.data.ip_addr()) {
        if !addresses.contains(&ip.to_canonical()) {
            addresses.push(ip.to_canonical());
        }
    }
    let is_name = (1..=MAX_NAME_BYTES).contains(&name.len());
    is_name.then_some(match (message.metadata.message_type, message.metadata.response_code) {
        (MessageType::Query, _) => Event::Queried(name),
        (_, ResponseCode::ServFail | ResponseCode::Refused) => Event::LookupFailed(name),
        _ => Event::Named(name, addresses),
    })
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn parse_answer(message: &[u8]) -> Option<(String, Vec<std::net::IpAddr>)> {
        match parse_message(message)? {
            Event::Named(name, addresses) => Some((name, addresses)),
            Event::Queried(name) | Event::LookupFailed(name) => Some((name, Vec::new())),
            _ => None,
        }
    }

    /// An answer with an alias, and then one address.
    fn answer(labels: &[&[u8]]) -> Vec<u8> {
        let name = labels.iter().flat_map(|label| [&[label.len() as u8], *label].concat());
        let alias = [0xc0, 12, 0, 5, 0, 1, 0, 0, 0, 9, 0, 3, 1, b'c', 0];
        let address = [1, b'c', 0, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4, 192, 0, 2, 7];
        let header = [0, 1, 0x81, 0x80, 0, 1, 0, 2, 0, 0, 0, 0];
        [&header[..], &name.collect::<Vec<_>>(), &[0, 0, 1, 0, 1], &alias, &address].concat()
    }

    #[test]
    fn the_name_is_the_one_that_was_asked_for() {
        let parsed = parse_answer(&answer(&[b"PyPI", b"example", b"com"]));
        assert_eq!(parsed, Some(("pypi.example.com".into(), vec![[192, 0, 2, 7].into()])));
    }

    #[test]
    fn a_name_is_escaped_and_bounded() {
        let (name, _) = parse_answer(&answer(&[b"a\x1b[2J\n\xff.b", b"com"])).unwrap();
        assert_eq!(name, r"a\033\[2j\012\377\.b.com");
        assert_eq!(parse_answer(&answer(&[&[0; 63], &[0; 63]])), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2_000, ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_answer_gives_a_printable_name_or_nothing(
            label in prop::collection::vec(any::<u8>(), 1..64),
            damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..4),
        ) {
            let mut message = answer(&[&label, b"com"]);
            damage.iter().for_each(|(at, byte)| *at.get_mut(&mut message) = *byte);
            if let Some((name, _)) = parse_answer(&message) {
                prop_assert!(name.len() <= 253 && name.bytes().all(|byte| byte.is_ascii_graphic()));
            }
        }
    }
}
