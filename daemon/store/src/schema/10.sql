CREATE TABLE budgets (
    -- Of the VM that it was given to.
    id   TEXT PRIMARY KEY,
    book TEXT NOT NULL
) STRICT;

CREATE TABLE budget_members (
    vm     TEXT PRIMARY KEY,
    budget TEXT NOT NULL,
    -- Whether it sleeps only because the budget is used up.
    held   INTEGER NOT NULL DEFAULT 0
) STRICT, WITHOUT ROWID;
CREATE INDEX budget_members_by_budget ON budget_members (budget, held);
CREATE INDEX vms_by_parent ON vms (parent_id) WHERE parent_id IS NOT NULL;

CREATE TRIGGER budget_forked AFTER INSERT ON vms WHEN new.parent_id IS NOT NULL BEGIN
    INSERT OR IGNORE INTO budget_members (vm, budget)
    SELECT new.id, budget FROM budget_members WHERE vm = new.parent_id;
END;

-- A VM stays a member for as long as it can be recreated.
CREATE TRIGGER budget_member_abandoned AFTER DELETE ON vms
WHEN old.pending IS NOT NULL AND NOT EXISTS (SELECT 1 FROM deleted WHERE id = old.id AND record IS NOT NULL) BEGIN
    DELETE FROM budget_members WHERE vm = old.id;
END;
CREATE TRIGGER budget_member_deleted AFTER INSERT ON deleted WHEN new.record IS NULL BEGIN
    DELETE FROM budget_members WHERE vm = new.id;
END;
CREATE TRIGGER budget_member_forgotten AFTER UPDATE OF record ON deleted WHEN new.record IS NULL BEGIN
    DELETE FROM budget_members WHERE vm = new.id;
END;

CREATE TRIGGER budget_unused AFTER DELETE ON budget_members
WHEN NOT EXISTS (SELECT 1 FROM budget_members WHERE budget = old.budget) BEGIN
    DELETE FROM budgets WHERE id = old.budget;
END;
