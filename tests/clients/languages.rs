//! What a refusal looks like to each language's own HTTP client.

use breaker_tests::*;

const SERVER: &str = "192.0.2.10:80";
const PYTHON: &str =
    "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read())";
const NODE: &str = "fetch(process.argv[1]).then((reply) => reply.text()).then(console.log)";
const JAVA: &str = "class Get { public static void main(String[] url) throws Exception {
    java.net.URI.create(url[0]).toURL().openStream().transferTo(System.out); } }";

#[test]
fn curl_python_node_and_java_report_connection_refused_and_recover() {
    let lab = Lab::new();
    let server = Server::start(SERVER);
    let java = lab.write("Get.java", JAVA);
    let clients = [
        (vec!["curl", "--verbose"], "Connection refused"),
        (vec!["python3", "-c", PYTHON], "[Errno 111] Connection refused"),
        (vec!["node", "-e", NODE], "ECONNREFUSED"),
        (vec!["java", java.to_str().unwrap()], "ConnectException: Connection refused"),
    ];
    let fetch = |words: &[&str]| run(lab.guarded(words[0]).args(&words[1..]).arg(&server.url));
    let agent =
        lab.agent(&Lab::direct(&[&server.url], "", "probe = { interval = 0.2, timeout = 0.5 }"));

    // It still accepts connections, so any refusal is the hook's.
    server.hang();
    agent.await_state(0, "open");
    for (words, complaint) in &clients {
        let (code, _, errors) = fetch(words);
        assert_ne!(code, 0, "{words:?}");
        assert_contains!(errors, complaint);
    }

    server.answer(200);
    agent.await_state(0, "closed");
    for (words, _) in &clients {
        let (code, output, errors) = fetch(words);
        assert!(code == 0 && output.contains(SERVER), "{words:?}: {output}{errors}");
    }
}
