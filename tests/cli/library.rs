//! The engine as another program uses it, through its public items alone.

use std::fs;
use std::sync::{Arc, Mutex, OnceLock, RwLock};
use std::time::Duration;

use blockio::{Call, Disk, Operation};
use engine::{
    CheckOptions, Context, CopyMethod, ErrorKind, Event, ExpireOptions, InitOptions,
    RepositoryOptions, RestoreOptions, Setting, TakeOptions, Target, TargetAction, VerifyOptions,
    WarningCode,
};
use testkit::Postgres;

use crate::support::{Lab, Site, Tree, flip, noise, sample_tree};

fn recording() -> (Context, Arc<Mutex<Vec<Event>>>) {
    let events = Arc::new(Mutex::new(Vec::new()));
    let own = Arc::clone(&events);
    (Context::new(move |event| own.lock().unwrap().push(event)), events)
}

fn take_of(lab: &Lab, output: &str) -> TakeOptions {
    let mut take = TakeOptions::default();
    (take.directory, take.writing.outputs) = (Some(lab.path("source")), vec![lab.path(output)]);
    take
}

#[test]
fn one_context_keeps_a_repository_and_recovers_to_a_point() {
    let Some(postgres) = Postgres::newest() else { return };
    let (site, (mut context, events)) = (Site::new(&postgres), recording());
    let (source, repository) = (&site.source, RepositoryOptions::new([site.lab.path("a/pg")]));
    context.program = site.program();
    let mut take = TakeOptions::default();
    (take.directory, take.repository) = (Some(source.data_dir().into()), repository.clone());
    take.connection.user = Some("postgres".into());
    let [old, full] = [(); 2].map(|()| engine::take(&take, &context).unwrap().record);
    site.note(source, "before");
    take.parent = Some("latest".into());
    let child = engine::take(&take, &context).unwrap().record;
    site.note(source, "kept");
    source.sql("SELECT pg_create_restore_point('here')");
    site.note(source, "too late");

    let mut expire = ExpireOptions::default();
    (expire.repository, expire.keep_full) = (repository.clone(), 1.try_into().ok());
    let expired = engine::expire(&expire, &context).unwrap();
    assert_eq!((expired.removed, expired.kept.len()), (vec![old], 2));
    let listing = engine::list(&repository, &context).unwrap();
    let chain = listing.backups.iter().map(|it| (&it.record.id, it.parent.as_ref()));
    assert_eq!(Vec::from_iter(chain), [(&full.id, None), (&child.id, Some(&full.id))]);
    let checked = engine::check(&CheckOptions::new(repository.clone()), &context).unwrap();
    assert_eq!((checked.problems, checked.newest.unwrap().0), (vec![], child.id.clone()));

    let mut restore = RestoreOptions::new("latest", site.lab.path("new"));
    (restore.repository, restore.target) = (repository, Some(Target::Name("here".into())));
    restore.settings = vec![Setting::new("cluster_name", "it's new").unwrap()];
    assert_eq!(engine::restore(&restore, &context).unwrap().id, Some(child.id));
    let restored = site.start("new");
    assert_eq!(Site::notes(&restored), "before kept");
    assert_eq!(restored.sql("SHOW cluster_name"), "it's new");
    let events = events.lock().unwrap();
    assert!(!events.iter().any(|event| matches!(event, Event::Warning(_))), "{events:#?}");
}

#[test]
fn progress_only_grows_and_ends_with_all_bytes() {
    let (lab, (mut context, events)) = (Lab::new(), recording());
    fs::create_dir(lab.path("source")).unwrap();
    fs::write(lab.path("source/table"), noise(1, 12 << 20)).unwrap();
    context.progress_interval = Some(Duration::from_millis(10));
    let mut take = take_of(&lab, "out");
    take.max_rate = (24 << 20).try_into().ok();
    engine::take(&take, &context).unwrap();
    let events = events.lock().unwrap();
    let reports =
        events.iter().filter_map(|it| if let Event::Progress(it) = it { Some(it) } else { None });
    let reports = Vec::from_iter(reports);
    let (last, earlier) = reports.split_last().unwrap();
    assert!(last.is_finished && last.done_bytes == last.total_bytes && last.done_bytes >= 12 << 20);
    assert!(!earlier.is_empty() && earlier.iter().all(|it| !it.is_finished));
    assert!(reports.is_sorted_by_key(|it| it.done_bytes));
}

#[test]
fn a_cancelled_take_removes_what_it_wrote() {
    let (lab, handle) = (Lab::new(), Arc::new(OnceLock::<Context>::new()));
    fs::create_dir(lab.path("source")).unwrap();
    fs::write(lab.path("source/table"), noise(1, 12 << 20)).unwrap();
    let (own, out) = (Arc::clone(&handle), lab.path("out"));
    let context = handle.get_or_init(|| {
        Context::new(move |_| {
            own.get().filter(|_| out.exists()).into_iter().for_each(Context::cancel)
        })
    });
    let mut take = take_of(&lab, "out");
    take.max_rate = (32 << 10).try_into().ok();
    assert_eq!(engine::take(&take, context).unwrap_err().kind(), ErrorKind::Cancelled);
    assert!(!lab.has("out"));
}

#[test]
fn a_failure_has_its_kind_and_does_not_spoil_the_next_operation() {
    let (lab, (context, events)) = (Lab::new(), recording());
    sample_tree(&lab.path("source"));
    let take = |output| engine::take(&take_of(&lab, output), &context);
    std::thread::scope(|scope| {
        ["one", "two"].map(|it| scope.spawn(move || take(it).unwrap())).map(|it| it.join().unwrap())
    });
    let error = take("one").unwrap_err();
    assert_eq!((error.kind(), error.message().hint.is_some()), (ErrorKind::Refused, true));

    let volume = lab.fullest_volume("one");
    flip(&volume, volume.metadata().unwrap().len() / 2);
    let restore =
        |name| engine::restore(&RestoreOptions::new(lab.path(name), lab.path("new")), &context);
    assert_eq!(restore("one").unwrap_err().kind(), ErrorKind::Damaged);
    let mut verify = VerifyOptions::default();
    verify.backups = vec![lab.path("one"), lab.path("two")];
    let verified = engine::verify(&verify, &context).unwrap();
    assert_eq!(
        Vec::from_iter(verified.backups.iter().map(|it| it.intact)),
        [Some(false), Some(true)]
    );
    restore("two").unwrap();
    Tree::of(lab.path("new")).assert_equals(&Tree::of(lab.path("source")), "the restore");

    let mut shared = take_of(&lab, "a");
    shared.writing.outputs.push(lab.path("b"));
    shared.writing.copies = 2;
    engine::take(&shared, &context).unwrap();
    let is_told =
        |it: &Event| matches!(it, Event::Warning(it) if it.code == WarningCode::SharedDevice);
    assert!(events.lock().unwrap().iter().any(is_told));
}

#[test]
fn options_that_the_command_line_cannot_give_are_refused_before_anything_is_written() {
    let (lab, context) = (Lab::new(), Context::new(|_| ()));
    sample_tree(&lab.path("source"));
    let takes: [fn(&mut TakeOptions); 6] = [
        |it| it.full_every = Some(Duration::from_secs(1)),
        |it| it.writing.copies = 0,
        |it| it.writing.writers = Some(0),
        |it| it.label = "two\nlines".into(),
        |it| it.directory = None,
        |it| it.writing.outputs = vec!["".into()],
    ];
    for (index, change) in takes.into_iter().enumerate() {
        let mut take = take_of(&lab, "out");
        change(&mut take);
        assert_eq!(engine::take(&take, &context).unwrap_err().kind(), ErrorKind::Usage, "{index}");
    }
    engine::take(&take_of(&lab, "backup"), &context).unwrap();
    let restores: [fn(&mut RestoreOptions); 6] = [
        |it| it.action = Some(TargetAction::Pause),
        |it| (it.tablespace_dir, it.original_tablespaces) = (Some("/spaces".into()), true),
        |it| it.method = CopyMethod::Link,
        |it| (it.delta, it.method) = (true, CopyMethod::Clone),
        |it| it.output = "".into(),
        |it| it.output = "gs://bucket/out".into(),
    ];
    for (index, change) in restores.into_iter().enumerate() {
        let mut restore = RestoreOptions::new(lab.path("backup"), lab.path("out"));
        change(&mut restore);
        assert_eq!(
            engine::restore(&restore, &context).unwrap_err().kind(),
            ErrorKind::Usage,
            "{index}"
        );
    }
    assert!(!lab.has("out"));
    assert_eq!(
        engine::expire(&ExpireOptions::default(), &context).unwrap_err().kind(),
        ErrorKind::Usage
    );
}

#[test]
fn a_zero_expires_nothing_and_a_busy_repository_says_so() {
    let (lab, context) = (Lab::new(), Context::new(|_| ()));
    sample_tree(&lab.path("source"));
    let init = || engine::init(&InitOptions::new([lab.path("repo")]), &context);
    init().unwrap();
    assert_eq!(init().unwrap_err().kind(), ErrorKind::AlreadyExists);
    let mut expire = ExpireOptions::default();
    expire.repository = RepositoryOptions::new([lab.path("repo")]);
    expire.keep_within = Some(Duration::ZERO);
    assert_eq!(engine::expire(&expire, &context).unwrap_err().kind(), ErrorKind::Usage);

    let (mut take, kinds) = (TakeOptions::default(), Arc::new(Mutex::new(Vec::new())));
    (take.directory, take.repository) = (Some(lab.path("source")), expire.repository.clone());
    expire.keep_within = Some(Duration::from_secs(1));
    let own = Arc::clone(&kinds);
    let meddling = Context::new(move |event| {
        if let Event::Phase("making the backup durable") = event {
            own.lock().unwrap().push(engine::expire(&expire, &context).unwrap_err().kind());
        }
    });
    engine::take(&take, &meddling).unwrap();
    assert_eq!(*kinds.lock().unwrap(), [ErrorKind::Busy]);
}

#[test]
fn async_code_hears_of_a_stall_and_can_cancel() {
    let lab = Lab::new();
    fs::create_dir(lab.path("source")).unwrap();
    fs::write(lab.path("source/table"), noise(1, 12 << 20)).unwrap();
    let (sender, mut events) = tokio::sync::mpsc::channel(1);
    let mut context = Context::new(move |event| _ = sender.blocking_send(event));
    let gate = Arc::new(RwLock::new(()));
    let (closed, own) = (gate.write().unwrap(), Arc::clone(&gate));
    context.disk = Some(Disk::with_hook(Arc::new(move |call: Call<'_>| {
        if call.operation == Operation::Write {
            drop(own.read());
        }
        Ok(())
    })));
    let (mut take, runtime) = (take_of(&lab, "out"), tokio::runtime::Runtime::new().unwrap());
    take.max_rate = (32 << 10).try_into().ok();
    let own = context.clone();
    let taking = runtime.spawn_blocking(move || engine::take(&take, &own));
    while !matches!(events.blocking_recv().unwrap(), Event::Stalled(_)) {}
    context.cancel();
    drop((closed, events));
    let error = runtime.block_on(taking).unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);
    assert_eq!(error.message().detail.as_deref(), Some("So nothing was kept."));
}
