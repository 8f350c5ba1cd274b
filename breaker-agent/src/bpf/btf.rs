//! Finds one field of `struct sock` in the kernel's type information (BTF).
//!
//! A C program would have the loader do this, but Rust cannot emit such relocations, and aya does
//! not show a struct's members. The format is in the kernel's `Documentation/bpf/btf.rst`.

const STRUCT: u32 = 4;
/// The length of a `struct sk_buff_head` comes after its two pointers.
const QUEUE_LENGTH: u64 = 16;

/// Where `struct sock` keeps the length of its error queue. `None` on a kernel without BTF.
pub fn error_queue_offset() -> Option<u64> {
    let btf = std::fs::read("/sys/kernel/btf/vmlinux").ok()?;
    Some(member_offset(&btf, "sock", "sk_error_queue")? + QUEUE_LENGTH)
}

fn member_offset(btf: &[u8], parent: &str, member: &str) -> Option<u64> {
    let word = |at: usize| Some(u32::from_ne_bytes(*btf.get(at..)?.first_chunk()?));
    let size = |at: usize| Some(word(at)? as usize);
    let (types, strings) = (size(4)? + size(8)?, size(4)? + size(16)?);
    let is_named = |at: usize, name: &str| {
        let text = size(at).and_then(|offset| btf.get(strings + offset..));
        text.and_then(|text| text.strip_prefix(name.as_bytes())?.first()) == Some(&0)
    };
    let (mut at, end) = (types, types + size(12)?);
    while at < end {
        let info = word(at + 4)?;
        let (kind, count, rest) = (info >> 24 & 0x1f, info as usize & 0xffff, at + 12);
        if kind == STRUCT && is_named(at, parent) {
            let found = (0..count).map(|index| rest + 12 * index).find(|&it| is_named(it, member));
            return Some(u64::from(word(found? + 8)? & 0xff_ffff) / 8);
        }
        // What follows a type's header depends on its kind.
        at = rest
            + match kind {
                1 | 14 | 17 => 4,
                3 => 12,
                4 | 5 | 15 | 19 => 12 * count,
                6 | 13 => 8 * count,
                2 | 7..=12 | 16 | 18 => 0,
                _ => return None,
            };
    }
    None
}
