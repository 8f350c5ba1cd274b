//! Finds two fields of `struct sock` in the kernel's type information (BTF).
//!
//! A C program would have the loader do this, but Rust cannot emit such relocations, and aya does
//! not show a struct's members. The file is several megabytes, and the struct comes early, so it is
//! read as a stream. Its format is in the kernel's `Documentation/bpf/btf.rst`.

use std::{
    fs::File,
    io::{BufReader, Read},
    os::unix::fs::FileExt,
};

const STRUCT: u32 = 4;
/// `struct sock` has twice as many. Reading a name takes a system call, so smaller structs are skipped.
const LEAST_MEMBERS: u32 = 40;
/// The length of a `struct sk_buff_head` comes after its two pointers.
const QUEUE_LENGTH: u64 = 16;

/// Where `struct sock` keeps the length of its error queue, and its pending error. `None` on a kernel
/// without BTF.
pub fn error_offsets() -> Option<[u64; 2]> {
    let btf = File::open("/sys/kernel/btf/vmlinux").ok()?;
    let [queue, error] = member_offsets(&btf, b"sock\0", [b"sk_error_queue\0", b"sk_err\0"])?;
    Some([queue + QUEUE_LENGTH, error])
}

fn member_offsets(btf: &File, parent: &[u8], wanted: [&[u8]; 2]) -> Option<[u64; 2]> {
    let mut reader = BufReader::with_capacity(64 * 1024, btf);
    let [_, header_length, types, _, strings, _] = words(&mut reader)?;
    reader.seek_relative(i64::from(header_length + types) - 24).ok()?;
    let is_named = |offset: u32, name: &[u8]| {
        let (mut text, at) = (vec![0; name.len()], header_length + strings + offset);
        btf.read_exact_at(&mut text, at.into()).is_ok() && text == name
    };
    loop {
        let [name, info, _] = words(&mut reader)?;
        let (kind, count) = (info >> 24 & 0x1f, info & 0xffff);
        if kind == STRUCT && count >= LEAST_MEMBERS && is_named(name, parent) {
            let members: Vec<_> = (0..count).map_while(|_| words::<3>(&mut reader)).collect();
            let [first, second] = wanted.map(|member| {
                let [_, _, bits] = members.iter().find(|&&[name, ..]| is_named(name, member))?;
                Some(u64::from(bits & 0xff_ffff) / 8)
            });
            return Some([first?, second?]);
        }
        // What follows a type's header depends on its kind.
        let rest = match kind {
            1 | 14 | 17 => 4,
            3 => 12,
            4 | 5 | 15 | 19 => 12 * count,
            6 | 13 => 8 * count,
            2 | 7..=12 | 16 | 18 => 0,
            _ => return None,
        };
        reader.seek_relative(rest.into()).ok()?;
    }
}

fn words<const N: usize>(reader: &mut impl Read) -> Option<[u32; N]> {
    let mut words = [0; N];
    reader.read_exact(bytemuck::cast_slice_mut(&mut words)).ok()?;
    Some(words)
}
