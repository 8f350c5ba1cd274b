//! What pods learn from each other, on the rig's stand-in for a node. Each pod has an owner and a
//! network namespace of its own, and pod N has the address 10.9.N.2.

use std::{path::PathBuf, thread::sleep};

use breaker_tests::*;

use crate::A;

struct Pod {
    cgroup: PathBuf,
    network: Host,
}

impl Pod {
    /// Calls as a client with a retry loop does, and returns how each try went. The hooks know a
    /// pod by the process that connects, so the client is a real one.
    fn keep_calling(&self, tries: usize) -> Vec<Dial> {
        let call = |_| {
            sleep(ms(200));
            let mut curl = Lab::command_in(&self.cgroup, "curl");
            match run(curl.args(["-s", "--connect-timeout", "0.7", A])).0 {
                0 => Dial::Connected,
                7 => Dial::Refused,
                28 => Dial::Hung,
                code => panic!("curl ended with {code}"),
            }
        };
        self.network.run(|| (0..tries).map(call).collect())
    }
}

/// Four pods, and an agent whose waits are too long to bring any recovery.
fn pods(lab: &Lab, node: &Node) -> (Agent, [Pod; 4]) {
    let pods = [1, 2, 3, 4].map(|number| Pod {
        cgroup: node.add_pod(&format!("pod{number}"), &format!("Job/job{number}")),
        network: Host::behind_gateway(&format!("veth{number}"), number),
    });
    let agent = node.agent(lab, "reset_timeout = 3600");
    until("they are enrolled", || agent.status()["pods"].as_array().unwrap().len() == 4);
    (agent, pods)
}

#[test]
fn the_one_pod_that_a_database_admits_is_not_refused_for_the_others_failures() {
    let lab = Lab::new();
    let (_server, node) = (Server::start(A), Node::new(&lab));
    let (_agent, [admitted, denied @ ..]) = pods(&lab, &node);
    Firewall::with("ip saddr != 10.9.1.2 tcp dport 80 drop");
    for tries in together(3, |index| denied[index].keep_calling(20)) {
        assert!(tries.contains(&Dial::Refused), "{tries:?}");
    }
    assert_eq!(admitted.keep_calling(15), [Dial::Connected; 15]);
}

#[test]
fn every_pod_is_back_soon_after_an_outside_address_returns() {
    let lab = Lab::new();
    let (_server, node) = (Server::start(A), Node::new(&lab));
    let (_agent, pods) = pods(&lab, &node);
    lab.black_hole(A);
    for tries in together(4, |index| pods[index].keep_calling(25)) {
        assert!(tries.contains(&Dial::Refused), "{tries:?}");
    }
    lab.heal(A);
    let last_tries = together(4, |index| pods[index].keep_calling(15).pop());
    assert_eq!(last_tries, [Some(Dial::Connected); 4]);
}
