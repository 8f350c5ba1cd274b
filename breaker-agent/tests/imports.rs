//! Imports run one way: between modules by the order of `lib.rs`, and between a module's files
//! without a cycle.

use std::{collections::BTreeMap, fs, path::Path};

/// The first name of each path that follows `root::`, also inside braces.
fn imported(source: &str, root: &str) -> Vec<String> {
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code: String = code.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let first_name = |text: &str| {
        text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect()
    };
    let mut names = Vec::new();
    for path in code.split(&format!("{root}::")).skip(1) {
        names.push(first_name(path));
        let mut depth = 0;
        for (at, c) in path.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (0, _) => break,
                (1, '{' | ',') => names.push(first_name(&path[at + 1..])),
                _ => {}
            }
        }
    }
    names
}

/// Each source file's path under `src`, without `.rs`, and its text.
fn sources() -> BTreeMap<String, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files = walkdir::WalkDir::new(&root).into_iter().map(|entry| entry.unwrap().into_path());
    let name =
        |path: &Path| path.strip_prefix(&root).unwrap().with_extension("").display().to_string();
    files
        .filter(|it| it.is_file())
        .map(|it| (name(&it), fs::read_to_string(&it).unwrap()))
        .collect()
}

#[test]
fn a_module_imports_only_from_the_groups_below_its_own() {
    let sources = sources();
    let mut rank = BTreeMap::new();
    for (index, group) in sources["lib"].split("\n\n").enumerate() {
        let modules = group.lines().filter_map(|line| line.split_once("mod ")?.1.strip_suffix(';'));
        rank.extend(modules.map(|module| (module, index)));
    }
    let mut checked = 0;
    for (file, source) in
        sources.iter().filter(|(file, _)| !["lib", "main"].contains(&file.as_str()))
    {
        let module = file.split('/').next().unwrap();
        for other in imported(source, "crate").iter().filter(|it| !it.is_empty() && *it != module) {
            assert!(rank[other.as_str()] > rank[module], "{file} imports {other}");
            checked += 1;
        }
    }
    assert!(checked > 100);
}

#[test]
fn no_files_of_one_module_import_each_other_in_a_circle() {
    let sources = sources();
    let siblings = |file: &str| -> Vec<String> {
        let Some((folder, _)) = file.rsplit_once('/') else { return Vec::new() };
        imported(&sources[file], "super").iter().map(|name| format!("{folder}/{name}")).collect()
    };
    let mut left: BTreeMap<_, _> =
        sources.keys().map(|file| (file.clone(), siblings(file))).collect();
    while let Some((file, _)) =
        left.iter().find(|(_, uses)| !uses.iter().any(|it| left.contains_key(it)))
    {
        left.remove(&file.clone());
    }
    assert!(left.is_empty(), "these are in a circle, or import one: {:?}", left.keys());
}
