//! A directory that mirrors `/docs`, with no engine behind it.

use relayfile_state::RemoteRoot;
use relayfile_syncer::{
    config::Config,
    request::Outcome,
    scope::Scope,
    seal::{SealError, SealTerms, seal},
};
use serde_json::Value;

use super::*;

pub struct Scene {
    pub service: Service,
    pub dir: TempDir,
    root: Root,
    config: Config,
}

impl Scene {
    /// Each file holds its own name, on both sides.
    pub fn new(service: impl Into<relayfile_fixtures::Config>, names: &[&str]) -> Self {
        let (service, (dir, root)) = (Service::start(service), directory());
        for name in names {
            service.put(&format!("/docs/{name}"), name);
            fs::create_dir_all(dir.path().join(name).parent().unwrap()).unwrap();
            fs::write(dir.path().join(name), name).unwrap();
        }
        service.put("/elsewhere", "not mirrored");
        let docs = RemoteRoot::new("/docs").unwrap();
        let config = Config::new("ws".into(), docs, dir.path().into(), "/state".into());
        Self { service, dir, root, config }
    }

    pub async fn seal(&self, generation: u64) -> Result<Value, SealError> {
        let ttl = Duration::from_secs(60);
        seal(
            (&self.config, &Scope::of(&self.config, Default::default())),
            &self.root,
            &client(&self.service),
            SealTerms { session: "session".into(), generation, ttl },
        )
        .await
    }

    pub async fn verify(&self) -> Outcome {
        relayfile_syncer::verify(
            (&self.config, &Scope::of(&self.config, Default::default())),
            &self.root,
            &client(&self.service),
        )
        .await
    }
}
