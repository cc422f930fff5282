//! Azure's ways to name an account and its credentials.

use std::fs;

use super::{assert_restores, lab_with};
use crate::support::{Azurite, Fault, Proxy, Runner};

#[test]
fn each_usual_way_to_give_credentials_works() {
    let Some(store) = Azurite::start() else { return };
    let (mut lab, whole) = (lab_with(Vec::new()), Azurite::connection_string(store.port));
    let endpoint =
        ("AZURE_STORAGE_SERVICE_ENDPOINT", format!("http://127.0.0.1:{}/account", store.port));
    let account = ("AZURE_STORAGE_ACCOUNT", "account\n".to_owned());
    lab.environment = vec![
        endpoint.clone(),
        account.clone(),
        ("AZURE_STORAGE_KEY", "ZHVtbXktc2VjcmV0\r\n".into()),
    ];
    lab.ok("init az://container/pg");
    // A token that cannot delete is enough for a take.
    lab.environment = vec![
        endpoint,
        account,
        ("AZURE_STORAGE_SAS_TOKEN", format!("?{}", Azurite::token("rwlc"))),
    ];
    (0..2).for_each(|_| {
        _ = lab
            .ok("take source --repo az://container/pg --storage az://container,storage-class=cool")
    });
    lab.run("expire --repo az://container/pg --keep-full 1").fails("the store refuses");
    lab.environment.clear();
    let token = format!(
        "BlobEndpoint=http://127.0.0.1:{}/account;SharedAccessSignature={}",
        store.port,
        Azurite::token("rl")
    );
    for text in [
        format!("\u{feff}{whole}\r\n"),
        format!("\"{whole}\"\n"),
        whole.replace(';', ";\n").to_owned(),
        token,
    ] {
        fs::write(lab.path("account"), text).unwrap();
        lab.ok("check --repo az://container/pg --storage az://container,connection-file=~/account");
    }
    assert_restores(
        &lab,
        "latest --repo az://container/pg --storage az://container,connection-file=account",
    );
}

#[test]
fn a_wrong_setting_is_named_and_no_secret_is_shown() {
    let Some(store) = Azurite::start() else { return };
    let (mut lab, whole) = (lab_with(Vec::new()), Azurite::connection_string(store.port));
    let down = Proxy::http(0, |_, _| Some(Fault::Reset));
    let with_token = |port| {
        format!(
            "BlobEndpoint=http://127.0.0.1:{port}/account;SharedAccessSignature=sv=2021-12-02&sig=sesame"
        )
    };
    for (text, container, said) in [
        (whole.clone(), "other", "no such container"),
        (whole.replace("ZHVtbXktc2VjcmV0", "sesameAA"), "container", "refuses the credentials"),
        (whole.replace("ZHVtbXktc2VjcmV0", "sesame!"), "container", "not base64"),
        (with_token(store.port), "container", "refuses the credentials"),
        (with_token(down.port), "container", "the connection to 127.0.0.1"),
        ("sesame".into(), "container", "no valid storage account"),
        (
            format!("BlobEndpoint=http://127.0.0.1:{}/account", down.port),
            "container",
            "there are no credentials",
        ),
    ] {
        lab.environment = vec![("AZURE_STORAGE_CONNECTION_STRING", text)];
        let line = format!(
            "take source -o az://{container}/a --log-file log --log-level debug --storage az://{container},patience=100ms"
        );
        let run = lab.run(&line).fails(said).says(&format!("az://{container}/a"));
        assert!(!(run.log + &fs::read_to_string(lab.path("log")).unwrap()).contains("sesame"));
    }
}

#[test]
fn a_managed_identity_is_asked_for_only_by_choice() {
    let service = Proxy::http(0, |_, head| {
        let token = r#"{"access_token": "issued", "expires_on": "4102444800"}"#;
        Some(match head {
            _ if head.contains("/identity") => Fault::Reply(200, token),
            _ if head.contains("authorization: Bearer issued") => {
                Fault::Reply(404, "<Error><Code>ContainerNotFound</Code></Error>")
            }
            _ => Fault::Status(418),
        })
    });
    let url = format!("http://127.0.0.1:{}", service.port);
    let mut lab = lab_with(vec![
        ("AZURE_STORAGE_SERVICE_ENDPOINT", url.clone()),
        ("AZURE_IMDS_ENDPOINT", format!("{url}/identity")),
    ]);
    lab.run("list --repo az://container/pg").fails("there are no credentials");
    assert_eq!(service.connections(), 0);
    lab.environment.push(("PBACKUP_AZURE_INSTANCE_CREDENTIALS", "1".into()));
    lab.run("list --repo az://container/pg").fails("no such container");
}
