# Takes away what the ledger lists.

remove() {
  if named_in=$(grep -lsi "^[^#]*TaskProlog *= *\"\?$prolog" "${SLURM_CONF:-/etc/slurm/slurm.conf}" \
    /etc/slurm*/*.conf /run/slurm/conf/*.conf | head -n 1 | grep .); then
    fail "Slurm would kill every task without $prolog; take it out of $named_in first"
  fi
  for role in agent collector; do
    [ ! -e $units/rankmem-$role.service ] || try "stop rankmem-$role" systemctl disable --now rankmem-$role
  done
  [ "$(readlink $command)" != $opt/bin/rankmem ] || rm $command
  rm -f $opt/bin $opt/probe
  rm -rf $opt/releases $opt/probes /run/rankmem
  find $copies -type f -printf '/%P\n' | while read -r file; do
    if [ "$purge" ] || cmp -s "$file" "$copies$file"; then rm -f "$file"; fi
    if [ -e "$file" ]; then echo "Kept your $file."; else rm "$copies$file"; fi
  done
  try "reload systemd" systemctl daemon-reload
  systemctl reset-failed 'rankmem-*' 2>/dev/null || :
  while read -r delete account; do
    case $delete in userdel) database=passwd ;; *) database=group ;; esac
    if getent $database "$account" >/dev/null; then try "remove $account" "$delete" "$account"; fi
  done <$ledger/accounts
  : >$ledger/accounts
  # What stays goes to root, since the next account to be made may get the same number.
  kept=$(find $copies -type f)
  for data in /var/lib/rankmem-agent /var/lib/rankmem-collector; do
    [ -z "$purge" ] || rm -rf $data
    if [ -d $data ]; then chown -hR root:root $data && echo "Kept $data." && kept=yes; fi
  done
  [ ! -d $etc ] || find $etc -nogroup -exec chgrp -h root {} +
  sort -r $ledger/folders | while read -r folder; do rmdir "$folder" 2>/dev/null || :; done
  if [ "$kept" ]; then echo "To remove what was kept: $0 --undo --purge"; else rm -r $ledger; fi
}
