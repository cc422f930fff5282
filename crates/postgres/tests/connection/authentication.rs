//! Passwords, peers, and the limits that a client can put on them.

use nix::unistd::{User, geteuid};
use pbackup_postgres::connection::{Connection, quote_identifier};
use testkit::{Cluster, Postgres};

use crate::{ask_both, assert_outcome, connect, resolve, set_rules, value};

fn cluster_with_users(postgres: &Postgres) -> Cluster {
    let cluster = Cluster::new(postgres);
    cluster.sql(
        "CREATE USER scram PASSWORD 'pä ss'; CREATE USER clear PASSWORD 'pä ss';
         SET password_encryption = md5; CREATE USER md5 PASSWORD 'pä ss'",
    );
    let rules = "local all scram scram-sha-256\nlocal all clear password\nlocal all md5 md5";
    set_rules(&cluster, rules);
    cluster
}

#[tokio::test]
async fn every_password_method_tells_missing_from_wrong_from_right() {
    for postgres in Postgres::all() {
        let cluster = cluster_with_users(&postgres);
        for user in ["scram", "clear", "md5"] {
            let mut settings = resolve(&cluster, &format!("user={user}"), &[]).unwrap();
            let missing = Connection::connect(&settings).await.unwrap_err();
            assert!(missing.needs_password(), "{missing}");

            settings.set_password("SECRET".into());
            let wrong = Connection::connect(&settings).await.unwrap_err();
            assert_eq!((wrong.sqlstate(), wrong.needs_password()), (Some("28P01"), false));
            assert_eq!(
                wrong.to_string(),
                format!(
                    "could not connect to {settings}: password authentication failed for user {user:?}"
                )
            );

            settings.set_password("pä ss".into());
            let mut connection = Connection::connect(&settings).await.unwrap();
            assert_eq!(value(&mut connection, "SELECT user").await, user);
            assert_eq!(connection.server_version().0, postgres.major());
        }
    }
}

#[tokio::test]
async fn the_client_can_rule_methods_out() {
    let Some(postgres) = Postgres::newest_since(16) else {
        return;
    };
    let cluster = cluster_with_users(&postgres);
    for (dbname, expected) in [
        ("user=scram require_auth=md5,scram-sha-256", Ok("scram")),
        ("user=md5 require_auth=!password", Ok("md5")),
        ("require_auth=!password", Ok("postgres")),
        ("require_auth=none", Ok("postgres")),
        ("user=clear require_auth=!password", Err("require_auth rules out")),
        ("user=md5 require_auth=scram-sha-256", Err("require_auth rules out")),
        ("require_auth=scram-sha-256", Err("require_auth rules out")),
        ("require_auth=!none", Err("require_auth rules out")),
        ("channel_binding=require", Err("channel_binding=require rules out")),
        ("user=scram channel_binding=require", Err("it needs TLS")),
        ("requirepeer=somebody-else", Err("but requirepeer is")),
    ] {
        let outcome = ask_both(&cluster, dbname, &[("PGPASSWORD", "pä ss")], "SELECT user").await;
        assert_outcome(outcome, expected, dbname);
    }
}

#[tokio::test]
async fn peer_authentication_admits_only_our_own_name() {
    let Some(postgres) = Postgres::newest() else {
        return;
    };
    let Some(account) = User::from_uid(geteuid()).unwrap() else {
        return testkit::skip("needs a user with a name");
    };
    let cluster = Cluster::new(&postgres);
    if account.name != "postgres" {
        cluster.sql(&format!("CREATE USER {}", quote_identifier(&account.name)));
    }
    cluster.sql("CREATE USER stranger");
    set_rules(&cluster, "local all all peer");
    let mut connection = connect(&cluster, &format!("user={}", account.name)).await;
    assert_eq!(value(&mut connection, "SELECT user").await, account.name);
    let stranger = resolve(&cluster, "user=stranger", &[]).unwrap();
    let error = Connection::connect(&stranger).await.unwrap_err();
    assert_eq!(error.sqlstate(), Some("28000"));
}
