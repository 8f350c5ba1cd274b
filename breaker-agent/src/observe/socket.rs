//! The control socket, which only its owner may use.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io::{self, ErrorKind},
    os::unix::{
        fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt, PermissionsExt},
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
};

use tokio::net::UnixSocket;

/// The socket's file, which is removed when this is dropped.
pub struct SocketFile {
    path: PathBuf,
    /// Held for life, so that two agents that start together cannot both think the path is free.
    _lock: File,
}

impl SocketFile {
    pub fn bind(path: &Path) -> io::Result<(UnixListener, Self)> {
        let taken = || {
            io::Error::new(
                ErrorKind::AddrInUse,
                "another agent is using it; give this one its own with --socket",
            )
        };
        if let Some(folder) = path.parent() {
            DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        }
        let lock = File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(path.with_added_extension("lock"))?;
        lock.try_lock().map_err(|_| taken())?;
        if let Ok(found) = fs::symlink_metadata(path) {
            if !found.file_type().is_socket() {
                return Err(io::Error::new(
                    ErrorKind::AlreadyExists,
                    "a file that is not a socket is in the way",
                ));
            }
            if UnixStream::connect(path).is_ok() {
                return Err(taken());
            }
            fs::remove_file(path)?;
        }
        let socket = UnixSocket::new_stream()?;
        socket.bind(path)?;
        // Before it listens, so that nobody else ever gets in.
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        Ok((socket.listen(128)?.into_std()?, Self { path: path.into(), _lock: lock }))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}
