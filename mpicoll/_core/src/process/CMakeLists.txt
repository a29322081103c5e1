find_package(Threads REQUIRED)
mpicoll_extension(_process module.cpp exit_hook.cpp relay.cpp watchdog.cpp)
target_link_libraries(_process PRIVATE Threads::Threads)
