//! The agent beside its peers. `docs/performance.md` has the method.

mod clients;
mod connects;
mod established;
mod harm;
mod jobs;
mod load;
mod lookalikes;
mod origins;
mod outages;
mod peers;
mod proxies;
mod report;
mod scale;
mod training;
mod xdp;

use std::path::PathBuf;

use clap::ValueEnum;
pub use established::hold;
use report::Report;
pub use training::train;

#[derive(clap::Args)]
pub struct Options {
    /// What to measure [default: all]
    groups: Vec<Group>,
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// In `harm` and `outages`, run only the cells whose name contains this, such as "a ban" or
    /// "Black hole, curl"
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: String,
    /// An Envoy binary, to measure beside the other proxies
    #[arg(long, value_name = "FILE")]
    envoy: Option<PathBuf>,
    /// Also draw the ratios, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Group {
    Connects,
    Xdp,
    Proxies,
    Workers,
    Scale,
    /// It takes 2 minutes
    Burst,
    /// It takes 3 minutes, with 20,000 connections open
    Established,
    Exec,
    /// It takes 8 minutes, since npm needs that long to give up
    Jobs,
    /// It takes 5 minutes, and fails if the agent harms a job
    Harm,
    /// It takes 6 minutes, and fails if a client is never told of an outage
    Outages,
}

pub fn run(options: &Options) {
    let (mut report, rounds) = (Report::default(), options.rounds.into());
    let (mut harmless, mut prompt) = (true, true);
    for group in Group::value_variants() {
        if !options.groups.is_empty() && !options.groups.contains(group) {
            continue;
        }
        eprintln!("measuring {}", group.to_possible_value().unwrap().get_name());
        match group {
            Group::Connects => connects::measure(&mut report, rounds),
            Group::Proxies => proxies::measure(&mut report, rounds, options.envoy.as_deref()),
            Group::Xdp => xdp::measure(&mut report, rounds),
            Group::Workers => proxies::measure_workers(&mut report, rounds),
            Group::Exec => jobs::measure_overhead(&mut report, rounds),
            Group::Scale => scale::measure(&mut report, rounds),
            Group::Burst => scale::measure_burst(&mut report),
            Group::Established => established::measure(&mut report),
            Group::Jobs => jobs::measure(&mut report),
            Group::Harm => harmless = harm::measure(&mut report, &options.only),
            Group::Outages => prompt = outages::measure(&mut report, &options.only),
        }
    }
    println!("{}", report.table());
    if let Some(path) = &options.chart {
        std::fs::write(path, report.chart()).unwrap();
    }
    assert!(harmless, "a job fared worse with the agent than without");
    assert!(
        prompt,
        "a client was never told of an outage, was harmed, or lost more than one connection"
    );
}
