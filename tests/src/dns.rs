//! The lab's name server. Every answer has a TTL of one second.

use std::{
    collections::HashMap,
    net::{IpAddr, UdpSocket},
    sync::{Arc, Mutex},
    time::Duration,
};

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{RData, Record, RecordType},
};

use crate::ms;

#[derive(Default)]
struct Zone {
    names: HashMap<String, Vec<IpAddr>>,
    down: bool,
    /// Queries of these types get SERVFAIL, if the name exists.
    failing: Vec<RecordType>,
    delay: Duration,
}

pub struct Dns(Arc<Mutex<Zone>>);

impl Dns {
    pub fn start() -> Self {
        Self::start_at("127.0.0.53:53")
    }

    pub fn start_at(address: &str) -> Self {
        let socket = Arc::new(UdpSocket::bind(address).unwrap());
        socket.set_read_timeout(Some(ms(200))).unwrap();
        let zone = Arc::new(Mutex::new(Zone::default()));
        let watched = Arc::downgrade(&zone);
        std::thread::spawn(move || {
            let mut packet = [0; 1500];
            while let Some(zone) = watched.upgrade() {
                if let Ok((length, client)) = socket.recv_from(&mut packet)
                    && let zone = zone.lock().unwrap()
                    && let Some(answer) = zone.answer(&packet[..length])
                {
                    let (socket, delay) = (socket.clone(), zone.delay);
                    std::thread::spawn(move || {
                        std::thread::sleep(delay);
                        socket.send_to(&answer, client)
                    });
                }
            }
        });
        Self(zone)
    }

    /// With no addresses, the name does not exist.
    pub fn set(&self, name: &str, addresses: &[&str]) {
        self.0
            .lock()
            .unwrap()
            .names
            .insert(format!("{name}."), addresses.iter().map(|ip| ip.parse().unwrap()).collect());
    }

    pub fn fail(&self, types: &[RecordType]) {
        self.0.lock().unwrap().failing = types.into();
    }

    pub fn delay(&self, delay: Duration) {
        self.0.lock().unwrap().delay = delay;
    }

    /// While it is down, it does not answer at all.
    pub fn set_down(&self, down: bool) {
        self.0.lock().unwrap().down = down;
    }
}

impl Zone {
    fn answer(&self, packet: &[u8]) -> Option<Vec<u8>> {
        let request = Message::from_vec(packet).ok().filter(|_| !self.down)?;
        let query = request.queries.first()?;
        let mut response = Message::response(request.metadata.id, request.metadata.op_code);
        response.metadata.recursion_available = true;
        response.add_query(query.clone());
        match self
            .names
            .get(&query.name().to_lowercase().to_string())
            .filter(|addresses| !addresses.is_empty())
        {
            None => response.metadata.response_code = ResponseCode::NXDomain,
            Some(_) if self.failing.contains(&query.query_type()) => {
                response.metadata.response_code = ResponseCode::ServFail
            }
            Some(addresses) => {
                let data = addresses
                    .iter()
                    .map(|&ip| RData::from(ip))
                    .filter(|data| data.record_type() == query.query_type());
                response.add_answers(
                    data.map(|data| Record::from_rdata(query.name().clone(), 1, data)),
                );
            }
        }
        response.to_vec().ok()
    }
}
