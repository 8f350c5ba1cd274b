//! What an agent holds in the kernel, read from the kernel and not from the agent.

use std::{
    collections::BTreeSet,
    fs,
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd},
    path::Path,
};

use aya::{
    maps::{HashMap, Map, MapData, MapInfo},
    programs::{ProgramInfo, loaded_programs},
};
use breaker_common::{Key, Rule};
use bytemuck::cast;

use crate::{Agent, process::field};

impl Agent {
    /// In bytes: the most that the process has had resident, with its programs and their maps.
    pub fn peak_memory(&self) -> u64 {
        let programs = self.programs();
        let code = programs.iter().map(|program| u64::from(program.memory_locked().unwrap()));
        let maps = map_ids(&programs).into_iter().map(|id| MapInfo::from_id(id).unwrap());
        // The process maps this one, so it is resident already.
        let maps = maps.filter(|map| map.name() != b"EVENTS").map(|map| {
            let map = map.fd().unwrap();
            let file = format!("/proc/self/fdinfo/{}", map.as_fd().as_raw_fd());
            field(Path::new(&file), "memlock").unwrap()
        });
        self.process.status_field("VmHWM") * 1024 + code.chain(maps).sum::<u64>()
    }

    pub fn rules(&self) -> std::collections::HashMap<SocketAddr, Rule> {
        let is_rules = |id: &u32| MapInfo::from_id(*id).unwrap().name() == b"RULES";
        let id = map_ids(&self.programs()).into_iter().find(is_rules).unwrap();
        let map = Map::HashMap(MapData::from_id(id).unwrap());
        let map: HashMap<_, [u8; size_of::<Key>()], [u8; size_of::<Rule>()]> =
            map.try_into().unwrap();
        map.iter()
            .flatten()
            .map(|(key, rule)| (cast::<_, Key>(key).address(), cast(rule)))
            .collect()
    }

    pub fn programs(&self) -> Vec<ProgramInfo> {
        let files = fs::read_dir(format!("/proc/{}/fdinfo", self.process.id())).unwrap();
        let ids: BTreeSet<_> =
            files.flatten().filter_map(|file| field(&file.path(), "prog_id")).collect();
        loaded_programs().flatten().filter(|program| ids.contains(&program.id().into())).collect()
    }
}

fn map_ids(programs: &[ProgramInfo]) -> BTreeSet<u32> {
    programs.iter().flat_map(|program| program.map_ids().unwrap().unwrap()).collect()
}
