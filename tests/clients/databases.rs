//! Real database servers, which keep count of the clients that connect and say nothing.

use std::process::Stdio;

use breaker_tests::*;

const DATABASE: &str = "192.0.2.10:3306";

#[test]
fn mariadb_does_not_block_a_host_for_its_tcp_probes() {
    let lab = Lab::new();
    // MariaDB counts errors only for a host whose name it can look up.
    lab.write("hosts", "127.0.0.1 localhost\n192.0.2.1 a.example.com\n192.0.2.10 b.example.com\n");
    lab.write("users.sql", "CREATE USER app@'%';\n");
    let script = "options=\"--no-defaults --user=root --datadir=$PWD/data --innodb-log-file-size=4M\"
        mariadb-install-db $options --skip-test-db
        exec /usr/sbin/mariadbd $options --socket=$PWD/socket --pid-file=$PWD/pid --log-warnings=0 --init-file=$PWD/users.sql";
    let mut server = Lab::command_in(&lab.cgroup, "sh");
    server.args(["-ec", script]).current_dir(lab.path("")).stdout(Stdio::null());
    let mut server = Process::spawn(&mut server);
    let query = ["--no-defaults", "-h192.0.2.10", "-uapp", "-Ne", "SELECT 6 * 7"];
    until_within(PATIENCE * 3, "MariaDB answers", || {
        assert!(!server.has_ended(), "MariaDB did not start");
        run(lab.guarded("mariadb").args(query)).0 == 0
    });

    let agent = lab.agent(&Lab::direct(&[DATABASE], "", "probe = { interval = 0.05 }"));
    // By default it blocks a host after 100.
    until_within(PATIENCE * 3, "150 probes have passed", || {
        agent.metric("breaker_probes_total", &["result=passed"]) >= 150.0
    });
    assert_eq!(succeed(lab.guarded("mariadb").args(query)), "42\n");
}
