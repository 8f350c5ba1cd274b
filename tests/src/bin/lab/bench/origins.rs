//! The servers behind the proxies: nginx with and without TLS, and nghttpd for gRPC.

use std::{fs::File, path::PathBuf, sync::Mutex};

use breaker_tests::{Authority, Lab, Process};

use super::load::{LOAD_CPU, pin};

pub const PLAIN: &str = "127.0.0.1:8080";
/// Its certificate is for `localhost`.
pub const TLS: &str = "127.0.0.1:8443";
pub const GRPC: &str = "127.0.0.1:8081";
pub const DEAD: &str = "127.0.0.1:9";
pub const GIB: u64 = 1 << 30;

/// The certificate that a proxy has to trust.
pub fn authority(lab: &Lab) -> PathBuf {
    lab.path("authority.pem")
}

/// The path of a file of `size` bytes.
pub fn file(lab: &Lab, size: usize) -> String {
    publish(lab, format!("files/{size}"), &vec![b'x'; size])
}

/// The path of a gRPC method. Its file holds a message of `size` bytes, which is both the request
/// and the answer.
pub fn method(lab: &Lab, size: usize) -> String {
    let message = [&[0][..], &(size as u32).to_be_bytes(), &vec![b'x'; size]].concat();
    publish(lab, format!("echo.Echo/Say{size}.grpc"), &message)
}

/// A file is written only once, since another run may be reading it.
fn publish(lab: &Lab, path: String, content: &[u8]) -> String {
    static WRITING: Mutex<()> = Mutex::new(());
    let (_turn, name) = (WRITING.lock().unwrap(), format!("www/{path}"));
    if !lab.path(&name).exists() {
        lab.write(&name, content);
    }
    path
}

/// `/big` has 1 GiB, and any path that is no [`file`] has 1 KiB.
pub fn http(lab: &Lab) -> Process {
    File::create(lab.write("www/big", "")).unwrap().set_len(GIB).unwrap();
    let issuer = Authority::new();
    lab.write("authority.pem", issuer.pem());
    let (certificate, key) = issuer.issue("localhost");
    let (pem, root) = (lab.write("origin.pem", certificate + &key), lab.path("www"));
    // With one cipher, every proxy does the same work.
    let server = format!(
        "server {{ listen {PLAIN}; listen {TLS} ssl; ssl_certificate {pem:?}; ssl_certificate_key {pem:?};
           ssl_protocols TLSv1.3; ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256;
           root {root:?}; location = /big {{}} location /files/ {{}} location / {{ return 200 {}; }} }}",
        "x".repeat(1024)
    );
    let origin = lab.nginx(PLAIN, &server);
    pin(&origin, LOAD_CPU);
    origin
}

pub fn grpc(lab: &Lab) -> Process {
    let (host, port) = GRPC.split_once(':').unwrap();
    let mut command = Lab::command_in(&lab.cgroup, "nghttpd");
    command.args(["--no-tls", "--no-content-length", "--trailer", "grpc-status: 0"]);
    command.arg("--mime-types-file").arg(lab.write("mime.types", "application/grpc grpc\n"));
    command.arg("--htdocs").arg(lab.path("www")).args(["--address", host, port]);
    let origin = Process::serve(&mut command, GRPC);
    pin(&origin, LOAD_CPU);
    origin
}
