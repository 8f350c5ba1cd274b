//! Builds the eBPF object, which is checked in so that plain `cargo build` needs only stable Rust.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use sha2::{Digest, Sha256};
use xshell::{Cmd, Shell, cmd};

use crate::{root, setup, target_dir};

const OBJECT: &str = "breaker-agent/bpf/breaker.bpf.o";
/// The sum of each source that the object was built from. A plain test checks them.
const SUMS: &str = "breaker-agent/bpf/sources.sha256";
const TARGET: &str = "bpfel-unknown-none";
/// The last that can borrow rustc's own LLVM.
const LINKER_VERSION: &str = "0.10.4";

pub fn refresh(sh: &Shell) -> Result<()> {
    if sh.read_file(SUMS).ok() != Some(sums(sh)?) {
        eprintln!("The eBPF sources have changed, so the object is rebuilt.");
        rebuild(sh)?;
    }
    Ok(())
}

pub fn rebuild(sh: &Shell) -> Result<()> {
    sh.write_file(OBJECT, build(sh)?)?;
    Ok(sh.write_file(SUMS, sums(sh)?)?)
}

/// Builds in two folders differ in their bytes, so this compares what the kernel would run.
pub fn verify(sh: &Shell) -> Result<()> {
    let (fresh, checked_in) =
        (instructions(&build(sh)?)?, instructions(&sh.read_binary_file(OBJECT)?)?);
    ensure!(
        !fresh.is_empty() && fresh == checked_in && sh.read_file(SUMS)? == sums(sh)?,
        "{OBJECT} is not what its sources build with this compiler; run `cargo xtask ebpf` and commit the result"
    );
    eprintln!(
        "{OBJECT} has the instructions that its sources build, in all {} functions.",
        fresh.len()
    );
    Ok(())
}

/// Runs `cargo SUBCOMMAND` on the eBPF crate.
pub fn cargo<'a>(sh: &'a Shell, subcommand: &str) -> Result<Cmd<'a>> {
    let linker = setup::cargo_tool(sh, "bpf-linker", LINKER_VERSION)?.join("bpf-linker");
    let (library, output) = (rust_sources(sh)?, target_dir().join("ebpf"));
    let cargo_home =
        sh.var("CARGO_HOME").or_else(|_| sh.var("HOME").map(|home| home + "/.cargo"))?;
    let mut flags = vec![
        // The hooks use nothing that differs between little-endian machines.
        "--cfg=bpf_target_arch=\"x86_64\"".into(),
        // v3 saves half registers on the stack. Without CAP_PERFMON, Linux 6.1 rejects that.
        "-Ctarget-cpu=v2".into(),
        // Socket storage needs BTF, which is made from the debug information.
        "-Cdebuginfo=2".into(),
        "-Clink-arg=--btf".into(),
        // Otherwise small copies and fills become calls to loops that go byte by byte, and one of
        // those compares pointers, which the verifier allows only with CAP_PERFMON.
        "-Clink-arg=--disable-expand-memcpy-in-order".into(),
        format!("-Clinker={}", linker.display()),
        format!("--remap-path-prefix={}=.", root().display()),
        format!("--remap-path-prefix={}=rust", library.display()),
    ];
    for registry in sh.read_dir(format!("{cargo_home}/registry/src"))? {
        flags.push(format!("--remap-path-prefix={}=crates", registry.display()));
    }
    Ok(cmd!(sh, "cargo {subcommand} --locked --release --manifest-path breaker-ebpf/Cargo.toml --target {TARGET} -Zbuild-std=core --target-dir {output}")
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))
}

fn build(sh: &Shell) -> Result<Vec<u8>> {
    cargo(sh, "build")?.run()?;
    let built = target_dir().join("ebpf").join(TARGET).join("release/breaker-ebpf");
    let stripped = built.with_extension("o");
    let objcopy = Path::new(&cmd!(sh, "rustc --print target-libdir").read()?)
        .with_file_name("bin/rust-objcopy");
    cmd!(sh, "{objcopy} --strip-debug {built} {stripped}").quiet().run()?;
    Ok(sh.read_binary_file(stripped)?)
}

/// The standard library's sources: from rustup if it can, else from conda-forge.
pub fn rust_sources(sh: &Shell) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let in_sysroot = Path::new(&cmd!(sh, "rustc --print sysroot").read()?).join(LIBRARY);
    let version = cmd!(sh, "rustc --version").read()?;
    let version = version.split(' ').nth(1).context("rustc printed no version")?;
    let name = format!("rust-src-{version}");
    let cached = setup::cache()?.join(&name).join(LIBRARY).exists();
    if in_sysroot.exists()
        || (!cached && cmd!(sh, "rustup component add rust-src").ignore_stderr().run().is_ok())
    {
        return Ok(in_sysroot);
    }
    let prefix = setup::conda(sh, &name, LIBRARY, &["--no-deps", &format!("rust-src={version}")]);
    Ok(prefix.context("`rustup component add rust-src` failed too")?.join(LIBRARY))
}

fn sums(sh: &Shell) -> Result<String> {
    let mut files =
        vec![root().join("breaker-ebpf/Cargo.toml"), root().join("breaker-ebpf/Cargo.lock")];
    files.extend(
        sh.read_dir("breaker-common/src")?.into_iter().chain(sh.read_dir("breaker-ebpf/src")?),
    );
    files.retain(|file| {
        file.extension()
            .is_some_and(|extension| ["rs", "toml", "lock"].iter().any(|known| extension == *known))
    });
    files.sort();
    let line = |file: &PathBuf| {
        Ok(format!(
            "{:x}  {}\n",
            Sha256::digest(sh.read_binary_file(file)?),
            file.strip_prefix(root())?.display()
        ))
    };
    files.iter().map(line).collect()
}

/// Each function's instructions, and the map that each of them refers to.
type Code = (Vec<u8>, Vec<(u64, String)>);

fn instructions(bytes: &[u8]) -> Result<BTreeMap<String, Code>> {
    let object = object::File::parse(bytes)?;
    let mut functions = BTreeMap::new();
    for symbol in object.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text) {
        let section =
            object.section_by_index(symbol.section_index().context("an undefined function")?)?;
        let range = symbol.address()..symbol.address() + symbol.size();
        let code = section
            .data_range(range.start, symbol.size())?
            .context("a function outside its section")?;
        let references = section
            .relocations()
            .filter(|(offset, _)| range.contains(offset))
            .filter_map(|(offset, relocation)| {
                let object::RelocationTarget::Symbol(index) = relocation.target() else {
                    return None;
                };
                Some((
                    offset - range.start,
                    without_hash(object.symbol_by_index(index).ok()?.name().ok()?),
                ))
            });
        functions.insert(without_hash(symbol.name()?), (code.to_vec(), references.collect()));
    }
    Ok(functions)
}

/// A mangled name has its crate's hash between `Cs` and `_`, and that depends on the folder.
fn without_hash(name: &str) -> String {
    let parts =
        name.split_once("Cs").and_then(|(head, rest)| Some([head, rest.split_once('_')?.1]));
    parts.map_or(name.into(), |parts| parts.concat())
}
