//! What the facts of a repository cannot show, so that no planner could keep a promise about it.

use store::SourceKind;

use super::Life;
use crate::history::world::ServerIndex;
use crate::history::{Agreement, BackupFacts, BackupIndex, WalPlace};

impl Life {
    fn backups_of(&self, server: ServerIndex) -> impl Iterator<Item = &BackupFacts> {
        let repository = &self.world.repository;
        let born = self.world[server].history.written;
        repository
            .facts
            .backups
            .iter()
            .filter(move |it| repository.contents[&it.id].1.history.written == born)
    }

    /// Whether the repository could tell production from the others. A rehearsal looks like a
    /// failover until production shows that it goes on, and a server that has sent nothing is unknown.
    pub fn is_production_evident(&self) -> bool {
        let repository = &self.world.repository;
        let is_known = |server: &ServerIndex| {
            repository.owners.values().any(|owner| owner == server)
                || self.backups_of(*server).next().is_some()
        };
        // Without its history file, the first backup is all that dates a branch.
        let latest_birth = |server: &ServerIndex| {
            let history = &self.world[*server].history;
            let is_archived = repository.owners.get(&history.timeline()) == Some(server)
                && repository.facts.histories.contains_key(&history.timeline());
            let first = self.backups_of(*server).map(|it| self.taken_at(it)).min();
            if is_archived { history.written } else { first.or(Some(self.world.now)) }
        };
        let others = self.rivals.iter().chain(&self.reigns).filter(|it| **it != self.production);
        let birth = others.filter(|it| is_known(it)).filter_map(latest_birth).max();
        let production = &self.world[self.production];
        let own = repository.files.iter().filter(|(file, _)| {
            repository.owners.get(&file.segment.timeline) == Some(&self.production)
        });
        let commits = own.flat_map(|(_, records)| records).filter(|it| it.row().is_some());
        let of_primary = self
            .backups_of(self.production)
            .filter(|it| it.position.as_ref().unwrap().kind == SourceKind::Primary);
        let signs = commits.map(|it| it.time).chain(of_primary.map(|it| self.taken_at(it)));
        is_known(&self.production) && signs.chain(production.history.written).max() >= birth
    }

    /// Whether the planner has put a backup on the branch of its server's twin, and no fact could
    /// have told it better. Twins write the same history file. So only the time of that file, or
    /// WAL that can be compared with the archive's, tells their backups apart. Release 1 and a
    /// remote `take` record no such time, and a standby has only that of its copy.
    pub fn mistakes_a_twin(&self) -> bool {
        let repository = &self.world.repository;
        let planner = repository.planner();
        let server = |backup: &BackupIndex| &repository.contents[&planner[*backup].id].1;
        planner.backups().iter().any(|backup| {
            let (position, ours) = (planner[*backup].position.as_ref().unwrap(), server(backup));
            let home = &planner[planner.home(*backup)];
            let owner = repository.owners.get(&home.timeline()).map(|it| &self.world[*it]);
            let owner = owner.filter(|_| home.place == WalPlace::Archived);
            position.history.as_ref().and_then(|it| it.written) != ours.history.written
                && matches!(
                    repository.facts.agreement(position),
                    Agreement::Unknown | Agreement::NotArchived
                )
                && home.own.iter().map(server).chain(owner).any(|other| other.is_twin_of(ours))
        })
    }

    /// Whether the archive has a timeline that left the twin of another timeline there. A history
    /// file names an ancestor by its number and its fork, and twins have the same of both.
    pub fn has_archived_a_child_of_a_twin(&self) -> bool {
        let (world, owners) = (&self.world, &self.world.repository.owners);
        owners.values().any(|child| {
            world[*child].history.ends().any(|(ancestor, _)| {
                let founder = &world[world.founder(*child, ancestor)];
                owners.get(&ancestor).is_some_and(|owner| world[*owner].is_twin_of(founder))
            })
        })
    }
}
