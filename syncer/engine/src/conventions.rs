//! What names mean on a workspace, as far as the engine must know. Its host knows why.

use relayfile_state::{Hash, RelPath, RemoteRoot};

use crate::remote::ContentIdentity;

/// Pure functions of names. A `&str` is a path on the service.
#[derive(Debug, Clone, Copy)]
pub struct Conventions {
    /// Whether deleting the file deletes something outside the workspace.
    pub is_record: fn(&str) -> bool,
    /// Whether creating it asks for something there, so that it is sent even from a lazy repository.
    pub is_request: fn(&str) -> bool,
    /// Whether any write of it is passed on to somebody outside.
    pub takes_commands: fn(&str) -> bool,
    /// Whether it is a second name, which the service may drop without an event.
    pub is_alias: fn(&str) -> bool,
    /// Whether the directory stays when its last file goes.
    pub is_lasting_dir: fn(&str) -> bool,
    /// Whether another program writes this file into mirrors, for their readers alone.
    pub is_generated: fn(&RelPath) -> bool,
    /// Of a write: by its workspace, path and hash, whether it creates, and the key of its tries.
    pub identity: fn(&str, &str, Hash, bool, &str) -> ContentIdentity,
    pub repository_of: fn(&str) -> Option<&str>,
    /// The pattern for the files of repositories, in a mirror of this root.
    pub repositories_below: fn(&str) -> Option<String>,
    /// Whether the root is a cloned repository's files.
    pub is_clone: fn(&RemoteRoot) -> bool,
}

/// No name means anything.
impl Default for Conventions {
    fn default() -> Self {
        Self {
            is_record: |_| false,
            is_request: |_| false,
            takes_commands: |_| false,
            is_alias: |_| false,
            is_lasting_dir: |_| false,
            is_generated: |_| false,
            identity: |_, _, _, _, key| ContentIdentity {
                kind: "",
                key: key.into(),
                ttl_seconds: 0,
            },
            repository_of: |_| None,
            repositories_below: |_| None,
            is_clone: |_| false,
        }
    }
}
