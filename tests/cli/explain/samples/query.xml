<?xml version="1.0" ?>
<nvidia_smi_log>
  <attached_gpus>2</attached_gpus>
  <gpu id="00000000:17:00.0">
    <product_name>NVIDIA A10</product_name>
    <fb_memory_usage>
      <total>24000 MiB</total>
      <used>23000 MiB</used>
    </fb_memory_usage>
    <bar1_memory_usage>
      <total>32768 MiB</total>
      <used>4 MiB</used>
    </bar1_memory_usage>
    <processes>
      <process_info>
        <pid>4100</pid>
        <type>C</type>
        <process_name>python</process_name>
        <used_memory>22500 MiB</used_memory>
      </process_info>
      <process_info>
        <pid>4101</pid>
        <type>C</type>
        <process_name>python</process_name>
        <used_memory>500 MiB</used_memory>
      </process_info>
    </processes>
  </gpu>
  <gpu id="00000000:65:00.0">
    <product_name>NVIDIA A10</product_name>
    <fb_memory_usage>
      <total>24000 MiB</total>
      <used>12000 MiB</used>
    </fb_memory_usage>
    <bar1_memory_usage>
      <total>32768 MiB</total>
      <used>4 MiB</used>
    </bar1_memory_usage>
    <processes>
      <process_info>
        <pid>4101</pid>
        <type>C</type>
        <process_name>python</process_name>
        <used_memory>12000 MiB</used_memory>
      </process_info>
    </processes>
  </gpu>
</nvidia_smi_log>
