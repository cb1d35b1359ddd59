//! Exports and imports of memory, which can be what a context is for.

use gpuwatch_trace::{Record, Share, ShareWay};

use super::Call;
use crate::journal::Tier;
use crate::stack;
use crate::system::lock;

const MOST_SHARES: usize = 256;

impl Call {
    pub fn shared(&self, way: ShareWay) {
        let gpu = self.current_context().map(|context| context.gpu);
        let key = (way, gpu, stack::fingerprint(&self.thread.label(), &[]).0);
        let mut written = lock(&self.recorder.shares);
        if written.len() < MOST_SHARES && !written.contains(&key) {
            written.push(key);
            drop(written);
            let (site, t) = (self.rare_site(), self.recorder.now());
            self.recorder
                .journal
                .push(Tier::Event, &Record::Share(Share { t, way, gpu, site }));
        }
    }
}
