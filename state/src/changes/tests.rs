use super::*;

fn at(second: u64) -> Timestamp {
    Timestamp::from_second(second.cast_signed()).unwrap()
}

/// Appends a change at each of these seconds.
fn append(folder: &Path, seconds: impl IntoIterator<Item = u64>) -> Writer {
    let mut writer = Writer::open(folder, at(0)).unwrap();
    for second in seconds {
        let change = Change {
            change: Verb::Created,
            from: Origin::Local,
            revision: None,
            hash: None,
            branch: None,
        };
        let (time, path) = (at(second), RelPath::new("line\nbreak").unwrap());
        writer.append(Entry { change: Some(change), ..Entry::blank(path, time) }).unwrap();
    }
    writer
}

/// The numbers from `start` on, and whether any page missed some.
fn read(folder: &Path, mut start: Start) -> (Vec<u64>, bool) {
    let (mut seqs, mut missed) = (Vec::new(), false);
    loop {
        let page = read_page(folder, start).unwrap();
        seqs.extend(page.entries.iter().map(|entry| entry.seq));
        missed |= page.missed;
        if page.is_newest {
            return (seqs, missed);
        }
        start = Start::After(page.last);
    }
}

#[test]
fn the_first_format_is_read_and_continued() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("changes-v1-0000000001"), include_str!("v1-sample")).unwrap();
    let span = read_since(folder.path(), Timestamp::MIN).unwrap();
    let befores: Vec<_> = span.entries.iter().map(|it| it.before.map(|it| it.hash)).collect();
    assert_eq!(befores, [None, Some(Hash::of("a")), None]);
    assert_eq!(span.entries[0].after, span.entries[1].before);
    assert_eq!((span.entries[1].mode, span.missed), (Some(0o600), false));
    append(folder.path(), [9]);
    assert_eq!(read(folder.path(), Start::Oldest), (vec![1, 2, 3], false));
}

#[test]
fn a_reader_finds_its_place_across_files_and_restarts() {
    let folder = tempfile::tempdir().unwrap();
    append(folder.path(), 1..=2500);
    append(folder.path(), 2501..=5000);
    assert!(files(folder.path()).unwrap().len() > 2);
    for (start, first) in
        [(Start::Oldest, 1), (Start::After(1999), 2000), (Start::Since(at(4000)), 4000)]
    {
        assert_eq!(read(folder.path(), start), ((first..=5000).collect(), false), "{start:?}");
    }
    assert_eq!(read(folder.path(), Start::After(5000)), (vec![], false));
    assert_eq!(read_page(folder.path(), Start::Now).unwrap().last, 5000);
}

#[test]
fn a_reader_is_told_of_what_was_trimmed_or_never_was() {
    let folder = tempfile::tempdir().unwrap();
    append(folder.path(), 1..=5000).trim(at(4000)).unwrap();
    let missed = |start| read(folder.path(), start).1;
    assert_eq!([1, 4000, 5001].map(|seq| missed(Start::After(seq))), [true, false, true]);
    assert_eq!(
        [1, 4000].map(|it| read_since(folder.path(), at(it)).unwrap().missed),
        [true, false]
    );
    assert!(missed(Start::Since(at(1))) && !missed(Start::Oldest));
}

#[test]
fn damage_costs_only_its_lines_and_no_number_is_used_twice() {
    let folder = tempfile::tempdir().unwrap();
    append(folder.path(), 1..=3);
    let (_, file) = files(folder.path()).unwrap().remove(0);
    let text = fs::read_to_string(&file).unwrap().replace(r#""seq":2"#, "??") + r#"{"seq":4,"ti"#;
    fs::write(&file, text).unwrap();
    append(folder.path(), [4]);
    assert_eq!(read(folder.path(), Start::Oldest), (vec![1, 3, 4], true));

    fs::write(folder.path().join("changes-v1-0000000002"), "garbage").unwrap();
    assert!(append(folder.path(), []).seq() > 4);
}
