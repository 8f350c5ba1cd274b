//! The framing that all netlink protocols share: a request's header, and attributes.

use nix::libc::{NLA_F_NESTED, NLA_TYPE_MASK, NLM_F_REQUEST};

/// The size of `struct nlmsghdr`.
pub const HEADER: usize = 16;

/// A whole request, whose body is the `parts` in turn.
pub fn request(kind: u16, flags: i32, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let length = ((HEADER + body.len()) as u32).to_ne_bytes();
    let flags = ((NLM_F_REQUEST | flags) as u16).to_ne_bytes();
    [&length[..], &kind.to_ne_bytes(), &flags, &[0; 8], &body].concat()
}

/// One attribute, with its padding.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = (4 + value.len() as u16).to_ne_bytes();
    let mut bytes = [&length[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// An attribute that holds others.
pub fn nested(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED as u16, &parts.concat())
}

/// The value of the first attribute of the `wanted` kind.
pub fn find(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let [length, kind] = bytemuck::pod_read_unaligned::<[u16; 2]>(attributes.get(..4)?);
        let value = attributes.get(4..length.into())?;
        if kind & NLA_TYPE_MASK as u16 == wanted {
            return Some(value);
        }
        attributes = attributes.get(usize::from(length).next_multiple_of(4)..)?;
    }
}
