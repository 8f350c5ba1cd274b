//! The record of holds against a real model, with clocks that the test moves.

use std::time::Duration;

use breaker_core::{Model, State};

use super::*;
use crate::{
    api::Forced,
    config::{Mode, Source},
    holds::Terms,
    net::Dialer,
    routes::Service,
};

const A: &str = "192.0.2.10:80";
const B: &str = "192.0.2.11:80";
const C: &str = "192.0.2.12:80";
const HOUR: SignedDuration = SignedDuration::from_hours(1);

struct Rig {
    record: HoldRecord,
    stored: watch::Receiver<Holds>,
    model: Model,
    catalog: Catalog,
    directory: Directory,
    follows_fleet: bool,
    now: Time,
    wall: Timestamp,
}

fn config(endpoints: &[&str]) -> crate::config::Config {
    let text = format!("[kernel]\ndiscover = true\n[upstreams.web]\nendpoints = {endpoints:?}");
    Source { mode: Mode::Run, ..Source::default() }.parse(&text).unwrap()
}

fn lasting(seconds: u64) -> Terms {
    Terms { lasts: Some(Duration::from_secs(seconds)), ..Terms::default() }
}

impl Rig {
    fn new(endpoints: &[&str]) -> Self {
        Self::start(endpoints, Holds::default(), "2026-06-01T12:00:00Z".parse().unwrap())
    }

    fn start(endpoints: &[&str], holds: Holds, wall: Timestamp) -> Self {
        let ((sender, stored), now) = (watch::channel(holds), Time(1));
        let record = HoldRecord::restore(sender, now, wall).0;
        let catalog = Catalog::first(config(endpoints), Dialer(None));
        let (model, directory) = (Model::new(0), Directory::default());
        let mut rig =
            Self { record, stored, model, catalog, directory, follows_fleet: false, now, wall };
        rig.reload(endpoints);
        rig
    }

    fn restart(&self, endpoints: &[&str]) -> Self {
        Self::start(endpoints, Holds::parse(&self.stored.borrow().to_json()).unwrap(), self.wall)
    }

    fn change(&mut self, change: impl FnOnce(&mut HoldRecord, &Context) -> Effects) {
        let Self { follows_fleet, now, wall, .. } = *self;
        let (catalog, tables, directory) = (&self.catalog, self.model.tables(), &self.directory);
        let context = Context { catalog, tables, directory, follows_fleet, now, wall };
        for fact in change(&mut self.record, &context).facts {
            self.model.handle(fact, now);
        }
    }

    fn tell(&mut self, fact: Fact) {
        self.model.handle(fact, self.now);
        self.change(HoldRecord::reconcile);
    }

    fn reload(&mut self, endpoints: &[&str]) {
        self.catalog = self.catalog.next(config(endpoints));
        self.tell(Fact::Configured(Box::new(self.catalog.layout(false, false))));
    }

    fn look_up(&mut self, name: &str, answer: &str) {
        self.tell(Fact::Named(name.into(), vec![answer.parse::<SocketAddr>().unwrap().ip()]));
    }

    fn set_service(&mut self, name: &str, address: Option<&str>) {
        let service = address.map(|at| Service {
            addresses: vec![at.parse().unwrap()],
            opted_in: None,
            object: crate::routes::ObjectName::new("shop", "web", ""),
        });
        self.directory.update(vec![(name.into(), service)]);
        self.change(HoldRecord::reconcile);
    }

    fn ask(&mut self, request: Request) {
        self.change(|record, context| record.on_request(request, context).unwrap().1);
    }

    fn force(&mut self, state: Forced, target: &str, terms: Terms) {
        self.ask(Request::Force { target: target.into(), state, terms });
    }

    fn wait(&mut self, seconds: u64) {
        let time = Duration::from_secs(seconds);
        (self.now, self.wall) = (self.now + time, self.wall + time);
        self.model.catch_up(self.now);
        if self.record.is_due(self.now, self.wall) {
            self.change(HoldRecord::reconcile);
        }
    }

    /// Those of the three addresses that are forced open, themselves or through an endpoint.
    fn open(&self) -> Vec<&'static str> {
        let tables = self.model.tables();
        let is_open = |address: &&str| {
            let at = address.parse().unwrap();
            let mut targets =
                tables.endpoints_at(at).map(Target::Endpoint).chain([Target::Address(at)]);
            targets.any(|target| tables.forced(target) == Some(State::Open))
        };
        [A, B, C].into_iter().filter(is_open).collect()
    }

    fn is_paused(&self) -> bool {
        self.model.tables().is_paused()
    }
}

#[test]
fn a_step_back_of_the_clock_revives_no_hold() {
    let mut rig = Rig::new(&[A]);
    rig.force(Forced::Open, "web", lasting(2));
    rig.wait(3);
    rig.wall -= HOUR;
    rig.force(Forced::Open, B, Terms::default());
    assert_eq!((rig.open(), rig.restart(&[A]).open()), (vec![B], vec![B]));
}

#[test]
fn after_a_step_of_the_clock_a_pause_has_the_time_that_was_left_also_after_a_restart() {
    for step in [HOUR, -HOUR] {
        let mut rig = Rig::new(&[A]);
        rig.ask(Request::Pause(lasting(600)));
        rig.wall += step;
        rig.wait(100);
        rig.force(Forced::Open, B, Terms::default());
        for mut rig in [rig.restart(&[A]), rig] {
            rig.wait(499);
            assert!(rig.is_paused());
            rig.wait(1);
            assert!(!rig.is_paused());
        }
    }
}

#[test]
fn a_step_of_the_clock_neither_ends_nor_revives_a_hold_of_the_fleet() {
    for step in [HOUR, -HOUR] {
        let (mut rig, mut fleet) = (Rig::new(&[A]), Holds::default());
        rig.follows_fleet = true;
        fleet.holds.push(lasting(600).begin(Held::Paused, None, rig.wall).unwrap());
        fleet.holds.push(lasting(2).begin(Held::Open, Some("web".into()), rig.wall).unwrap());
        rig.change(|record, context| record.on_fleet(fleet.clone(), context));
        assert_eq!(rig.open(), [A]);
        rig.wait(3);
        rig.wall += step;
        fleet.holds.push(Terms::default().begin(Held::Open, Some(B.into()), rig.wall).unwrap());
        rig.change(|record, context| record.on_fleet(fleet, context));
        assert_eq!((rig.is_paused(), rig.open()), (true, vec![B]));
    }
}

#[test]
fn a_second_hold_of_the_same_millisecond_has_its_own_end() {
    let mut rig = Rig::new(&[A]);
    rig.ask(Request::Pause(Terms::default()));
    rig.ask(Request::Pause(lasting(5)));
    rig.wait(5);
    assert!(!rig.is_paused());
}

#[test]
fn a_hold_follows_its_upstream_but_not_to_an_endpoint_that_was_reset() {
    let mut rig = Rig::new(&[A, B]);
    rig.force(Forced::Open, "web", Terms::default());
    rig.ask(Request::Reset(format!("web:{B}")));
    assert_eq!(rig.restart(&[A, B, C]).open(), [A, C]);
    rig.reload(&[B, C]);
    assert_eq!(rig.open(), [C]);
    rig.ask(Request::Reset(format!("web:{C}")));
    assert_eq!((rig.open(), rig.stored.borrow().holds.len()), (vec![], 0));
}

#[test]
fn a_stored_hold_that_lists_only_some_endpoints_leaves_the_others_alone() {
    let text = r#"{"version": 1, "holds": [{"state": "open", "target": "web",
        "circuits": ["web:192.0.2.10:80"], "since": "2026-01-01T00:00:00Z"}]}"#;
    let mut rig = Rig::start(&[A, B], Holds::parse(text).unwrap(), Timestamp::now());
    assert_eq!(rig.open(), [A]);
    rig.reload(&[B, C]);
    assert_eq!(rig.open(), [C]);
}

#[test]
fn a_hold_on_a_host_name_follows_its_answers_and_outlasts_the_table_of_names() {
    for target in ["db.example.com:80", "db.example.com"] {
        let mut rig = Rig::new(&[C]);
        rig.look_up("db.example.com", A);
        rig.force(Forced::Closed, A, Terms::default());
        rig.force(Forced::Open, target, Terms::default());
        let mut rig = rig.restart(&[C]);
        assert_eq!(rig.open(), [A]);
        assert!(rig.record.may_cover("db.example.com"));
        rig.look_up("db.example.com", B);
        assert_eq!(rig.open(), [B]);
    }
}

#[test]
fn a_hold_follows_a_service_and_leaves_its_old_address_to_another() {
    let mut rig = Rig::new(&[C]);
    rig.set_service("db.shop", Some(A));
    rig.force(Forced::Open, "db.shop", Terms::default());
    rig.set_service("db.shop", Some(B));
    assert_eq!(rig.open(), [B]);
    rig.set_service("db.shop", None);
    rig.set_service("cart.shop", Some(B));
    assert_eq!(rig.open(), [""; 0]);
}

#[test]
fn the_end_of_an_endpoints_hold_leaves_that_of_its_address_standing() {
    let mut rig = Rig::new(&[A]);
    rig.force(Forced::Open, "web", Terms::default());
    rig.force(Forced::Open, A, Terms::default());
    rig.force(Forced::Open, "web", lasting(5));
    rig.wait(5);
    assert_eq!(rig.open(), [A]);
}
