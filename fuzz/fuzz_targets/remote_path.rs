//! No name from the service leads outside the mirror or into `.relay/`. The input is a root, a newline and a path.

#![no_main]

use std::path::Component;

use libfuzzer_sys::fuzz_target;
use relayfile_state::{RELAY_DIR, RelPath, RemoteRoot};
use relayfile_syncer::engine::short_name;

fuzz_target!(|input: &str| {
    let (root, remote) = input.split_once('\n').unwrap_or(("/", input));
    assert!(remote.split('/').all(|name| short_name(name).len() <= 220));
    let Ok(root) = RemoteRoot::new(root) else { return };
    assert_eq!(RemoteRoot::new(root.as_str()).as_ref(), Ok(&root));
    let Some(Ok(path)) = root.strip(remote).map(RelPath::new) else { return };
    let is_plain =
        |part| matches!(part, Component::Normal(name) if name != RELAY_DIR && name.len() <= 255);
    assert!(path.as_path().components().all(is_plain) && !path.as_str().contains('\0'));
    // Two remote files never share a local one.
    assert!(path.is_root() || root.join(path.as_str()) == remote);
    assert_eq!(path.parent().join(path.name()).as_ref(), Ok(&path));
    assert!(
        path.ancestors()
            .all(|dir| path.step_from(&dir).is_some_and(|step| path.starts_with(&step)))
    );
});
