//! gRPC's own client and server, with the proxy between them.

use breaker_tests::*;

const UPSTREAM: &str = "192.0.2.10:5000";
/// Debian's packages are installed for this one, which need not be the first on the path.
const PYTHON: &str = "/usr/bin/python3";

const SERVER: &str = r#"
import grpc, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
cancelled = threading.Event()
def sleep(request, context):
    time.sleep(float(request))
    return request
def watch(request, context):
    context.add_callback(cancelled.set)
    cancelled.wait()
    yield b""
unary = grpc.unary_unary_rpc_method_handler
handlers = {
    "Sleep": unary(sleep),
    "Fail": unary(lambda request, context: context.abort(grpc.StatusCode.UNAVAILABLE, "down")),
    "WasCancelled": unary(lambda request, context: b"%d" % cancelled.wait(10)),
    "Watch": grpc.unary_stream_rpc_method_handler(watch),
    "Echo": grpc.stream_stream_rpc_method_handler(lambda requests, context: requests),
}
server = grpc.server(ThreadPoolExecutor(32), [grpc.method_handlers_generic_handler("t", handlers)])
server.add_insecure_port(sys.argv[1])
server.start()
server.wait_for_termination()
"#;

const CLIENT: &str = r#"
import grpc, sys, time
channel = grpc.insecure_channel(sys.argv[1])
def call(name, request=b"0", timeout=20):
    try:
        return channel.unary_unary("/t/" + name)(request, timeout=timeout).decode()
    except grpc.RpcError as error:
        return error.code().name + (": " + error.details() if name == "Fail" else "")
def late():
    time.sleep(1.5)
    yield from [b"a", b"b"]
print(call("Sleep"), {call("Sleep", b"0.5", timeout=0.05) for _ in range(10)}, call("Sleep"))
print(list(channel.stream_stream("/t/Echo")(late())), call("Sleep", b"1.5"))
watch = channel.unary_stream("/t/Watch")(b"")
time.sleep(1.5)
print(watch.cancel(), call("WasCancelled"))
print([call("Fail") for _ in range(4)][-1])
"#;

#[test]
fn deadlines_quiet_streams_cancels_and_our_own_status_are_as_grpc_expects() {
    let lab = Lab::new();
    let _server = Process::serve(
        Lab::command_in(&lab.cgroup, PYTHON).args(["-c", SERVER, UPSTREAM]),
        UPSTREAM,
    );
    let url = format!("http://{UPSTREAM}");
    let _agent = lab.agent(&Lab::proxied(
        &[&url],
        "timeout = 1\nreset_timeout = 3600",
        "protocol = 'http2'",
    ));
    let output = succeed(lab.guarded(PYTHON).args(["-c", CLIENT, PROXY]));
    let rejected = format!(
        "UNAVAILABLE: circuit open for web:{url}: 3 failures in a row, last: gRPC status 14"
    );
    assert_eq!(
        output.lines().collect::<Vec<_>>(),
        ["0 {'DEADLINE_EXCEEDED'} 0", "[b'a', b'b'] 1.5", "True 1", &rejected]
    );
}
