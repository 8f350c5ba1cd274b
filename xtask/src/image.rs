//! A container image that holds the binary, the libraries that it links, and CA roots.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use xshell::{Shell, cmd};

use crate::{build_release, dist, setup};

/// Not this machine's bundle, which may hold its owner's private roots.
const PUBLIC_ROOTS: &str = "/usr/share/ca-certificates/mozilla";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The archive is in the OCI layout, and has the manifest that `docker load` reads as well.
pub fn build(sh: &Shell) -> Result<PathBuf> {
    let binary = build_release(sh)?;
    setup::packages(sh, &["ca-certificates"])?;
    let roots = sh
        .read_dir(PUBLIC_ROOTS)?
        .iter()
        .map(|file| sh.read_file(file))
        .collect::<Result<String, _>>()?;
    let mut files = vec![
        ("usr/bin/breaker-agent".into(), sh.read_binary_file(&binary)?),
        ("etc/ssl/certs/ca-certificates.crt".into(), roots.into_bytes()),
    ];
    for library in libraries(sh, &binary)? {
        files.push((library.strip_prefix("/")?.to_owned(), sh.read_binary_file(&library)?));
    }

    let mut archive = Archive::default();
    let layer = archive.blob("application/vnd.oci.image.layer.v1.tar", tar(&files)?);
    let config = json!({
        "architecture": dist::architecture(),
        "os": "linux",
        "config": {
            "Entrypoint": ["/usr/bin/breaker-agent"],
            "Cmd": ["run"],
            "Env": ["PATH=/usr/bin"],
            "Labels": {"org.opencontainers.image.version": VERSION, "org.opencontainers.image.licenses": env!("CARGO_PKG_LICENSE")},
        },
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    });
    let config =
        archive.blob("application/vnd.oci.image.config.v1+json", config.to_string().into());
    let media_type = "application/vnd.oci.image.manifest.v1+json";
    let manifest =
        json!({"schemaVersion": 2, "mediaType": media_type, "config": config, "layers": [layer]});
    let mut manifest = archive.blob(media_type, manifest.to_string().into());
    let name = format!("localhost/breaker-agent:{VERSION}");
    manifest["annotations"] =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": VERSION});
    archive.json("oci-layout", &json!({"imageLayoutVersion": "1.0.0"}));
    archive.json("index.json", &json!({"schemaVersion": 2, "manifests": [manifest]}));
    archive.json(
        "manifest.json",
        &json!([{"Config": blob_path(&config), "RepoTags": [name], "Layers": [blob_path(&layer)]}]),
    );

    let path = dist::folder().join(format!("breaker-agent-{VERSION}-image.tar"));
    sh.write_file(&path, tar(&archive.0)?)?;
    eprintln!("Wrote {name} to {}", path.display());
    Ok(path)
}

/// The shared libraries that `binary` needs, its loader included.
pub fn libraries(sh: &Shell, binary: &Path) -> Result<Vec<PathBuf>> {
    let listing = cmd!(sh, "ldd {binary}")
        .read()
        .with_context(|| format!("cannot list the libraries of {}", binary.display()))?;
    Ok(listing.split_whitespace().filter(|word| word.starts_with('/')).map(PathBuf::from).collect())
}

#[derive(Default)]
struct Archive(Vec<(PathBuf, Vec<u8>)>);

impl Archive {
    /// Returns its descriptor.
    fn blob(&mut self, media_type: &str, bytes: Vec<u8>) -> Value {
        let descriptor = json!({"mediaType": media_type, "digest": format!("sha256:{:x}", Sha256::digest(&bytes)), "size": bytes.len()});
        self.0.push((blob_path(&descriptor).into(), bytes));
        descriptor
    }

    fn json(&mut self, path: &str, value: &Value) {
        self.0.push((path.into(), value.to_string().into()));
    }
}

fn blob_path(descriptor: &Value) -> String {
    format!("blobs/{}", descriptor["digest"].as_str().unwrap_or_default().replace(':', "/"))
}

/// With no owners or times, so that the same files give the same digest.
fn tar(files: &[(PathBuf, Vec<u8>)]) -> Result<Vec<u8>> {
    let mut builder = tar::Builder::new(Vec::new());
    let folders: std::collections::BTreeSet<_> =
        files.iter().flat_map(|(path, _)| path.ancestors().skip(1)).collect();
    let folders = folders
        .into_iter()
        .filter(|folder| !folder.as_os_str().is_empty())
        .map(|folder| (folder, None));
    for (path, bytes) in
        folders.chain(files.iter().map(|(path, bytes)| (path.as_path(), Some(&bytes[..]))))
    {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(if bytes.is_some() {
            tar::EntryType::Regular
        } else {
            tar::EntryType::Directory
        });
        header.set_mode(if bytes.is_none_or(|bytes| bytes.starts_with(b"\x7fELF")) {
            0o755
        } else {
            0o644
        });
        header.set_size(bytes.unwrap_or_default().len() as u64);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        builder.append_data(&mut header, path, bytes.unwrap_or_default())?;
    }
    Ok(builder.into_inner()?)
}
