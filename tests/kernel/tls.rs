//! Trust, client certificates, and a company's proxy.

use std::{
    io::{Read, Write, copy},
    net::{TcpListener, TcpStream},
    sync::{Arc, mpsc},
    thread::spawn,
};

use breaker_tests::*;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};

use crate::{A, statuses};

const NAME: &str = "secure.example.com";
const URL: &str = "https://secure.example.com:80";
const AT_ONCE: &str = "failure_threshold = 1\nreset_timeout = 3600";

fn lab() -> Lab {
    let lab = Lab::new();
    lab.write("hosts", format!("192.0.2.10 {NAME}\n"));
    lab
}

#[test]
fn a_self_signed_certificate_in_ca_file_is_trusted_while_it_is_current_and_for_its_own_name() {
    for (names, last_year, status) in [
        (&[NAME][..], 2999, 200),
        (&[], 2999, 200),
        (&["other.example.com"], 2999, 502),
        (&[NAME], 2001, 502),
    ] {
        let (lab, key) = (lab(), KeyPair::generate().unwrap());
        let mut params =
            CertificateParams::new(names.iter().map(|it| it.to_string()).collect::<Vec<_>>())
                .unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        let certificate = params.self_signed(&key).unwrap().pem();
        let config = server_config(&certificate, &key.serialize_pem(), None);
        let _server = Server::start_with(A, Some(Arc::new(config).into()));
        lab.write("self.pem", certificate);
        let _agent = lab.agent(&Lab::proxied(&[URL], "", "ca_file = 'self.pem'"));
        assert_eq!(proxy_get("/").status, status, "{names:?} {last_year}");
    }
}

#[test]
fn a_server_that_we_do_not_trust_is_not_refused_for_those_who_do() {
    let lab = lab();
    let _server = Server::start_with(A, Some(Authority::new().acceptor(NAME, &[])));
    let agent = lab.agent(&Lab::proxied(&[URL], AT_ONCE, "probe = { interval = 0.05 }"));
    assert_eq!(statuses(&["/"; 3]), [502; 3]);
    agent.await_log("the probe fails for a reason on our side");
    assert_eq!((agent.state(0).as_str(), lab.dial(A)), ("closed", Dial::Connected));
}

#[test]
fn a_client_certificate_is_shown_and_the_lack_of_one_is_our_own_fault() {
    for protocol in ["http1", "http2"] {
        let (lab, authority) = (lab(), Authority::new());
        let (certificate, key) = authority.issue(NAME);
        let mut config = server_config(&certificate, &key, Some(&authority));
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let _server = Server::start_with(A, Some(Arc::new(config).into()));
        let (certificate, key) = authority.issue("agent.example.com");
        lab.write("both.pem", format!("{key}{certificate}"));
        [("ca.pem", authority.pem()), ("cert.pem", certificate), ("key.pem", key)]
            .into_iter()
            .for_each(|(name, text)| _ = lab.write(name, text));
        let config = |more| {
            Lab::proxied(
                &[URL],
                AT_ONCE,
                &format!("ca_file = 'ca.pem'\nprotocol = '{protocol}'\n{more}"),
            )
        };
        let agent = lab.agent(&config(""));
        for _ in 0..5 {
            assert_contains!(proxy_get("/").text(), "may want a cert_file");
        }
        for files in ["cert_file = 'cert.pem'\nkey_file = 'key.pem'", "cert_file = 'both.pem'"] {
            agent.reload(&config(files));
            assert_eq!(proxy_get("/").status, 200);
        }
        agent.rewrite(&config("cert_file = 'ca.pem'\nkey_file = 'key.pem'"));
        assert_contains!(run(&mut agent.command(&["reload"])).2, "the certificate's private key");
    }
}

#[test]
fn a_whole_response_needs_no_close_notify_and_a_short_one_still_fails() {
    let (lab, authority) = (lab(), Authority::new());
    let (certificate, key) = authority.issue(NAME);
    let (config, listener) =
        (Arc::new(server_config(&certificate, &key, None)), TcpListener::bind(A).unwrap());
    spawn(move || {
        for (stream, length) in listener.incoming().zip(["", "content-length: 9\r\n"]) {
            let connection = rustls::ServerConnection::new(config.clone()).unwrap();
            let mut tls = rustls::StreamOwned::new(connection, stream.unwrap());
            assert!(tls.read(&mut [0; 4096]).unwrap() > 0);
            write!(tls, "HTTP/1.1 200 OK\r\n{length}\r\nwhole").unwrap();
        }
    });
    lab.write("ca.pem", authority.pem());
    let agent = lab.agent(&Lab::proxied(&[URL], AT_ONCE, "ca_file = 'ca.pem'"));
    assert_eq!((proxy_get("/").text().as_str(), agent.state(0).as_str()), ("whole", "closed"));
    assert!(Http::connect(PROXY).try_request("GET", "/", &[], "").is_err());
    agent.await_state(0, "open");
}

/// It answers each `CONNECT` with the next status, tunnels to A after a 200, and passes on the heads.
fn company_proxy(statuses: &'static [u16]) -> mpsc::Receiver<String> {
    let (listener, (heads, seen)) =
        (TcpListener::bind("192.0.2.99:3128").unwrap(), mpsc::channel());
    spawn(move || {
        for (stream, status) in listener.incoming().zip(statuses) {
            let mut client = Raw::over(stream.unwrap());
            heads.send(client.read_head()).unwrap();
            client.write(&format!("HTTP/1.1 {status} \r\n\r\n"));
            if let (200, Ok(server)) = (status, TcpStream::connect(A)) {
                for (mut from, mut to) in [(&client.0, &server), (&server, &client.0)]
                    .map(|(a, b)| (a.try_clone().unwrap(), b.try_clone().unwrap()))
                {
                    spawn(move || copy(&mut from, &mut to));
                }
            }
        }
    });
    seen
}

#[test]
fn https_proxy_reaches_a_name_that_only_it_knows_and_only_its_word_on_the_endpoint_counts() {
    let (lab, authority) = (Lab::new(), Authority::new());
    let _server = Server::start_with(A, Some(authority.acceptor(NAME, &[])));
    let heads = company_proxy(&[407, 403, 503, 200]);
    lab.write("ca.pem", authority.pem());
    lab.write("hosts", "192.0.2.99 proxy.example.com\n");
    let variables =
        [("HTTPS_PROXY", "http://me:s3cret@proxy.example.com:3128"), ("no_proxy", "example.net")];
    let config = Lab::proxied(&[URL], AT_ONCE, "ca_file = 'ca.pem'");
    let agent = lab.agent_with(&config, Launch::Usual, |it| _ = it.envs(variables));
    for state in ["closed", "closed", "open"] {
        let reply = proxy_get("/");
        assert_eq!((reply.status, agent.state(0).as_str()), (502, state), "{}", reply.text());
        assert!(!reply.text().contains("s3cret"));
    }
    agent.cli(&["reset", "web"]);
    assert_eq!(proxy_get("/").text(), A);
    let head = heads.recv().unwrap();
    assert!(
        head.starts_with("CONNECT secure.example.com:80 ") && head.contains("Basic bWU6czNjcmV0"),
        "{head}"
    );
    assert!(!agent.log().contains("s3cret") && agent.addresses().is_empty());
}

#[test]
fn a_host_in_no_proxy_is_dialled_directly() {
    let (lab, authority) = (lab(), Authority::new());
    let _server = Server::start_with(A, Some(authority.acceptor(NAME, &[])));
    lab.write("ca.pem", authority.pem());
    for (exceptions, status) in
        [("a.example.net, .example.com", 200), ("*", 200), ("ample.com", 502)]
    {
        let variables = [("https_proxy", "192.0.2.99:3128"), ("no_proxy", exceptions)];
        let config = Lab::proxied(&[URL], AT_ONCE, "ca_file = 'ca.pem'");
        let agent = lab.agent_with(&config, Launch::Usual, |it| _ = it.envs(variables));
        assert_eq!(
            (proxy_get("/").status, agent.state(0).as_str()),
            (status, "closed"),
            "{exceptions}"
        );
    }
}
