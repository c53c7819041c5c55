//! Sets of replicas that work together.

use crate::{Result, ensure};

/// Divides the replicas of a [graph](crate::Graph::replicated) into groups of equal size, each of which is a ring.
///
/// Replica `r` is member `(r / stride) % size` of its group. Of six replicas, a size of 3 and a stride of 1 group
/// 0, 1, 2 and 3, 4, 5. A stride of 2 groups 0, 2, 4 and 1, 3, 5.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "CommGroup")]
pub struct ReplicaGroups {
    size: usize,
    stride: usize,
}

impl ReplicaGroups {
    /// Groups of `size` replicas that are `stride` apart. The product of the two must divide the number of replicas.
    pub fn new(size: usize, stride: usize) -> Self {
        Self { size, stride }
    }

    /// The members of a group.
    pub fn size(self) -> usize {
        self.size
    }

    /// The distance between the numbers of neighbouring members.
    pub fn stride(self) -> usize {
        self.stride
    }

    /// Checks that these groups take in each of so many replicas. `place` begins the error's message.
    pub fn check(self, replicas: usize, place: impl ToString) -> Result<()> {
        let Self { size, stride } = self;
        let divides = size.checked_mul(stride).is_some_and(|span| replicas.is_multiple_of(span));
        ensure!(divides, place, "{replicas} replicas cannot form groups of {size} that are {stride} apart");
        Ok(())
    }

    /// A replica's position in its group, for groups that [`check`](Self::check) has passed.
    pub fn member(self, replica: usize) -> usize {
        replica / self.stride % self.size
    }

    /// The replica that follows this one in its ring.
    pub(crate) fn next(self, replica: usize) -> usize {
        let member = self.member(replica);
        let first = replica - member * self.stride;
        first + (member + 1) % self.size * self.stride
    }
}
