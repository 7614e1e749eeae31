use relayfile_state::RemoteRoot;

use super::*;

const ROOT: &str = "/github/repos/acme/app/contents";

/// Plays words on one file, `f`: `+a` writes it under sha `a` and `-a` deletes that copy; `=a` and
/// `!a` publish an ordinary and a complete manifest, and list. Returns the live sha, or `-`.
fn live_after(history: &str) -> String {
    let contents = Contents::at(&RemoteRoot::new(ROOT).unwrap()).unwrap();
    let (mut catalog, mut service) = (Catalog::new(contents, Memory::default()), Listing::new());
    // Another file keeps the age of each import.
    for (word, number) in history.split(' ').zip(1..) {
        let (sign, sha) = word.split_at(1);
        let (stored, version) = (format!("{ROOT}/f@{sha}.json"), bare(&format!("rev_{number}")));
        match sign {
            "+" => {
                catalog.note_written(&stored, &version);
                service.entry(format!("{ROOT}/other@{sha}.json")).or_insert(version.clone());
                service.insert(stored, version);
            }
            "-" => {
                catalog.note_deleted(&stored, &version.revision);
                service.remove(&stored);
            }
            _ => {
                let (head, complete, revision) = (sha.into(), sign == "!", version.revision);
                let manifest =
                    Manifest { head, complete, expected_files: None, legacy: false, revision };
                catalog.relist(Some(manifest), &service, catalog.now());
            }
        }
    }
    catalog.live(&format!("{ROOT}/f")).and_then(|it| it.sha.clone()).unwrap_or("-".into())
}

#[test]
fn each_history_has_its_live_copy() {
    for (case, history, live) in [
        ("the head", "+a =a", "a"),
        ("an import under way", "+a =a +b", "a"),
        ("a new head", "+a =a +b =b", "b"),
        ("unchanged at a new head", "+a =a =b", "a"),
        ("changed at the head before", "+a =a +b =b =c", "b"),
        ("an old copy is rewritten", "+a =a +b =b =c +a", "b"),
        ("an old copy is cleared away", "+a =a +b =b =c -a", "b"),
        ("the live copy is deleted", "+a =a +b =b -b", "-"),
        ("and stays so at the next head", "+a =a +b =b -b =c", "-"),
        ("and is made again", "+a =a +b =b -b =c +c", "c"),
        ("the old head goes before the manifest comes", "+a =a +b -a", "b"),
        ("the head moves back", "+a =a +b =b =a =c", "a"),
        ("a stale copy written later", "+b +a =b =c", "b"),
        ("no manifest", "+b +a", "a"),
        ("no manifest, and a delete", "+a +b -b", "-"),
        ("a complete head that lacks the file", "+a !a !b", "-"),
        ("a complete clone's next import", "!a +b", "-"),
    ] {
        assert_eq!(live_after(history), live, "{case}");
    }
}

#[test]
fn a_late_report_undoes_neither_a_delete_nor_a_write_that_crossed_a_listing() {
    let contents = Contents::at(&RemoteRoot::new(ROOT).unwrap()).unwrap();
    let mut catalog = Catalog::new(contents, Memory::default());
    let [gone, new] = ["gone", "new"].map(|name| format!("{ROOT}/{name}@a.json"));
    let began = catalog.now();
    catalog.note_deleted(&gone, &"rev_2".into());
    catalog.note_written(&new, &bare("rev_3"));
    catalog.relist(None, &Listing::from([(gone.clone(), bare("rev_1"))]), began);
    catalog.note_written(&gone, &bare("rev_1"));
    assert_eq!([catalog.is_live(&gone), catalog.is_live(&new)], [false, true]);
}

fn bare(revision: &str) -> Version {
    announced(Some(revision.into()), None)
}
