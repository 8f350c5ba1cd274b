//! A container image that holds the binary, the C library, and CA roots, for each architecture.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use xshell::Shell;

use crate::{
    debian, dist,
    portable::{self, Architecture},
    target_dir,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const NAME: &str = concat!("localhost/breaker-agent:", env!("CARGO_PKG_VERSION"));
/// The binary asks for each, since an old glibc had them apart.
const LIBRARIES: [&str; 4] = ["libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0"];

type Files = Vec<(PathBuf, Vec<u8>)>;

/// The archive is in the OCI layout, with one index for all architectures. It also has the list that
/// older `docker load` reads, where each has a tag of its own, and the first has the plain one too.
pub fn build(sh: &Shell, architectures: &[Architecture]) -> Result<PathBuf> {
    let mut archive = Archive::default();
    let (mut manifests, mut for_docker) = (Vec::new(), Vec::new());
    for &architecture in architectures {
        let layer = tar(&files(sh, architecture)?)?;
        let layer = archive.blob("application/vnd.oci.image.layer.v1.tar", layer);
        let config = json!({
            "architecture": architecture.name(),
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
        let mut tags = vec![format!("{NAME}-{}", architecture.name())];
        tags.extend(for_docker.is_empty().then(|| NAME.into()));
        for_docker.push(
            json!({"Config": blob_path(&config), "RepoTags": tags, "Layers": [blob_path(&layer)]}),
        );
        let mut manifest = archive.document(
            "application/vnd.oci.image.manifest.v1+json",
            json!({"config": config, "layers": [layer]}),
        );
        manifest["platform"] = json!({"architecture": architecture.name(), "os": "linux"});
        manifests.push(manifest);
    }
    let mut index = archive
        .document("application/vnd.oci.image.index.v1+json", json!({"manifests": manifests}));
    index["annotations"] =
        json!({"io.containerd.image.name": NAME, "org.opencontainers.image.ref.name": VERSION});
    archive.json("oci-layout", &json!({"imageLayoutVersion": "1.0.0"}));
    archive.json("index.json", &json!({"schemaVersion": 2, "manifests": [index]}));
    archive.json("manifest.json", &json!(for_docker));

    let path = dist::folder().join(format!("breaker-agent-{VERSION}-image.tar"));
    sh.write_file(&path, tar(&archive.0)?)?;
    eprintln!("Wrote {NAME} to {}", path.display());
    Ok(path)
}

/// What a container of the image sees, in a folder.
pub fn unpacked(sh: &Shell, architecture: Architecture) -> Result<PathBuf> {
    let folder = target_dir().join(format!("image-{}", architecture.name()));
    sh.remove_path(&folder)?;
    tar::Archive::new(&tar(&files(sh, architecture)?)?[..]).unpack(&folder)?;
    Ok(folder)
}

/// A new volume takes the owner of its mount point, so Compose's user can keep its holds there.
const STATE_FOLDER: &str = "var/lib/breaker";
const NOBODY: u64 = 65534;

/// The roots are Debian's and not this machine's, which may hold its owner's private ones.
fn files(sh: &Shell, architecture: Architecture) -> Result<Files> {
    let debian =
        debian::unpacked(sh, debian::BOOKWORM, architecture, &["ca-certificates", "libc6"])?;
    let roots = sh.read_dir(debian.join("usr/share/ca-certificates/mozilla"))?;
    let roots = roots.iter().map(|file| sh.read_file(file)).collect::<Result<String, _>>()?;
    let mut files = vec![
        ("usr/bin/breaker-agent".into(), sh.read_binary_file(portable::agent(sh, architecture)?)?),
        ("etc/ssl/certs/ca-certificates.crt".into(), roots.into_bytes()),
        (Path::new(STATE_FOLDER).join(".keep"), Vec::new()),
    ];
    let folder = Path::new("lib").join(format!("{}-linux-gnu", architecture.machine()));
    let (place, loader) = match architecture {
        Architecture::Amd64 => ("lib64", "ld-linux-x86-64.so.2"),
        Architecture::Arm64 => ("lib", "ld-linux-aarch64.so.1"),
    };
    let read = |name| sh.read_binary_file(debian.join(&folder).join(name));
    files.push((Path::new(place).join(loader), read(loader)?));
    for library in LIBRARIES {
        files.push((folder.join(library), read(library)?));
    }
    Ok(files)
}

#[derive(Default)]
struct Archive(Files);

impl Archive {
    /// Returns its descriptor.
    fn blob(&mut self, media_type: &str, bytes: Vec<u8>) -> Value {
        let descriptor = json!({"mediaType": media_type, "digest": format!("sha256:{:x}", Sha256::digest(&bytes)), "size": bytes.len()});
        self.0.push((blob_path(&descriptor).into(), bytes));
        descriptor
    }

    /// A manifest or an index. Returns its descriptor.
    fn document(&mut self, media_type: &str, mut fields: Value) -> Value {
        (fields["schemaVersion"], fields["mediaType"]) = (2.into(), media_type.into());
        self.blob(media_type, fields.to_string().into())
    }

    fn json(&mut self, path: &str, value: &Value) {
        self.0.push((path.into(), value.to_string().into()));
    }
}

fn blob_path(descriptor: &Value) -> String {
    format!("blobs/{}", descriptor["digest"].as_str().unwrap_or_default().replace(':', "/"))
}

/// With fixed owners and no times, so that the same files give the same digest.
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
        let owner = if path.starts_with(STATE_FOLDER) { NOBODY } else { 0 };
        header.set_uid(owner);
        header.set_gid(owner);
        header.set_mtime(0);
        builder.append_data(&mut header, path, bytes.unwrap_or_default())?;
    }
    Ok(builder.into_inner()?)
}
